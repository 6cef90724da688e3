"""Calls the user's data creator with a config and a batch size."""

from collections.abc import Iterator
from typing import Any

from torch.utils import data

from learn import creators
from learn.data.batches import CreatorFeed
from learn.pytorch.seeding import seeded
from learn.pytorch.state import TrainState

_SIZE_KEY = "batch_size"


class DataCreator:
    """Calls a data creator once, and again only if its first result cannot be used.

    Attributes:
        local_batch_size: The batch size that the first call was given, which is one worker's part.
        reads_size: Whether the creator takes the size, as an argument or from its config.
        has_validation: Whether it returns a training loader and a validation loader.
    """

    def __init__(self, feed: CreatorFeed, state: TrainState) -> None:
        self.feed, self._state, self._creator = feed, state, feed.creator.open()
        self.local_batch_size = _TaggedSize(max(1, feed.batch_size // state.size))
        count = creators.count_arguments(self._creator, "The creator", "config", "batch_size")
        self.reads_size = self._takes_size_argument = count > 1
        self._first = self._call(self.local_batch_size)
        self.has_validation = _is_loader_pair(self._first) and self._first[1] is not None

    def first_result(self, training: bool) -> Any:
        """Returns the training or the validation data of the first call."""
        return self._pick(self._first, training)

    def call_again(self, training: bool, batch_size: int) -> Any:
        """Returns the training or the validation data of a new call."""
        return self._pick(self._call(batch_size), training)

    def _pick(self, result: Any, training: bool) -> Any:
        if not _is_loader_pair(result):
            return result
        return result[1] if self.has_validation and not training else result[0]

    def _call(self, batch_size: int) -> Any:
        state, config = self._state, self._state.config
        if not self._takes_size_argument:
            config = _ConfigWithSize(config, batch_size)
        timeout = state.strategy.worker_info.timeout
        # All workers get the same seed, so that a `random_split` gives them the same parts.
        with creators.data_creator_lock(self.feed.one_at_a_time, timeout), seeded(state.seed):
            result = creators.create(self._creator, config=config, batch_size=batch_size)
        if isinstance(config, _ConfigWithSize):
            self.reads_size |= config.size_was_given
            state.config.update(item for item in config.items() if item[0] != _SIZE_KEY)
        return result


class _TaggedSize(int):
    """A batch size that can be told, with `is`, from an equal number of the creator's own."""


class _ConfigWithSize(dict[str, Any]):
    """The config of a creator that takes no batch size, and may read `config["batch_size"]`.

    The key is added only if the user's config has it, so `config.get` still returns the creator's
    own default.
    """

    def __init__(self, config: dict[str, Any], size: int) -> None:
        super().__init__(config, **({_SIZE_KEY: size} if _SIZE_KEY in config else {}))
        self._size, self.size_was_given = size, _SIZE_KEY in config

    def __missing__(self, key: str) -> int:
        if key != _SIZE_KEY:
            raise KeyError(key)
        self.size_was_given = True
        return self._size


def _is_loader_pair(result: Any) -> bool:
    """Returns whether the result is a training and a validation loader, and not two batches."""
    is_two = isinstance(result, list | tuple) and len(result) == 2
    return is_two and isinstance(result[0], data.DataLoader | data.Dataset | Iterator)

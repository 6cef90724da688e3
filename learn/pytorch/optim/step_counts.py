"""The config that a scheduler creator receives, with `steps_per_epoch` and `total_steps` added."""

from collections.abc import Mapping
from typing import Any

from learn.errors import ArgumentError

_COUNT_KEYS = ("steps_per_epoch", "total_steps")


class NotCountedYet(BaseException):
    """Aborts a creator that reads a step count before any fit has counted the steps.

    It is a BaseException, so that an `except Exception` in the creator does not catch it.
    """


class UncountableError(ArgumentError):
    """A creator has read a step count, but the data has no length."""


class ConfigWithCounts(dict[str, Any]):
    """Gives the step counts to a creator that reads them by key, and records which it has read.

    The counts are not listed among the keys, so `**config` passes only what the user has put there.
    """

    def __init__(self, config: dict[str, Any], counts: Mapping[str, Any] | None) -> None:
        """`counts` is None before the first fit. A count that is missing or None is unknown."""
        super().__init__(config)
        self._config, self._counts = config, counts
        self._read_counts: dict[str, Any] = {}
        self._is_closed = False

    def close(self) -> dict[str, Any]:
        """Returns the counts that the creator has read. Only those can be read from now on."""
        self._counts, self._is_closed = dict(self._read_counts), True
        return dict(self._read_counts)

    def read_counts_used_by(self, function: Any) -> None:
        """Reads now the counts that a LambdaLR's function would read only in a later step."""
        cells = getattr(function, "__closure__", None) or ()
        if any(cell.cell_contents is self for cell in cells):
            for key in _COUNT_KEYS:
                if key in function.__code__.co_consts:
                    self.get(key)

    def __getitem__(self, key: str) -> Any:
        if key not in _COUNT_KEYS:
            return self._config[key]
        if key in self:
            return self._read_counts.get(key, self._config.get(key))
        if self._is_closed:
            raise ArgumentError(
                f"A scheduler read config[{key!r}] during training, but orca fills that in only "
                f"while the scheduler's creator runs. Read it in the creator, as in {key} = "
                f"config[{key!r}], and use that variable."
            )
        raise UncountableError(
            f"scheduler_creator= reads config[{key!r}], but the steps cannot be counted, because "
            "the data creator returns an iterable and not a map-style data set. Put "
            f"{key!r} in config= yourself."
        )

    def __contains__(self, key: Any) -> bool:
        if key not in _COUNT_KEYS:
            return key in self._config
        if key in self._config:
            count = self._config[key]
        elif self._counts is None:
            raise NotCountedYet
        else:
            count = self._counts.get(key)
        if count is not None and not self._is_closed:
            self._read_counts[key] = count.item() if hasattr(count, "item") else count
        return count is not None or key in self._config

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self._config[key] = value

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a plain dict with the counts that were read, for a scheduler that keeps it."""
        return dict, (self._config | self._read_counts,)

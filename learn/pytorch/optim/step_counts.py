"""The config that a scheduler's creator is given, in which it also finds the counts of steps."""

from collections.abc import Mapping
from typing import Any

from learn.errors import ArgumentError

COUNTS = ("steps_per_epoch", "total_steps")


class NotCountedYet(BaseException):
    """Ends a creator that asks for a count before any fit. A creator's `except` lets it pass."""


class UncountableError(ArgumentError):
    """A creator has asked for a count that the data does not give."""


class ConfigWithCounts(dict[str, Any]):
    """Gives the counts to a creator that asks for them by name, and records that it has.

    They are not among the keys, so `**config` passes only what the user has put there.
    """

    def __init__(self, config: dict[str, Any], counts: Mapping[str, Any] | None) -> None:
        """`counts` is None before a fit. A count that is missing or None cannot be had."""
        super().__init__(config)
        self._config, self._counts = config, counts
        self._read: dict[str, Any] = {}
        self._is_closed = False

    def close(self) -> dict[str, Any]:
        """Returns the counts that the creator has read. Only those can be read from now on."""
        self._counts, self._is_closed = dict(self._read), True
        return dict(self._read)

    def read_for(self, function: Any) -> None:
        """Reads the counts that a LambdaLR's function may take from here only in a later step."""
        cells = getattr(function, "__closure__", None) or ()
        if any(cell.cell_contents is self for cell in cells):
            for key in COUNTS:
                if key in function.__code__.co_consts:
                    self.get(key)

    def __getitem__(self, key: str) -> Any:
        if key not in COUNTS:
            return self._config[key]
        if key in self:
            return self._read.get(key, self._config.get(key))
        if self._is_closed:
            raise ArgumentError(
                f"A scheduler read config[{key!r}] during training, and its creator did not. Read "
                f"it in the creator, as in {key} = config[{key!r}], and use that variable."
            )
        raise UncountableError(
            f"scheduler_creator= reads config[{key!r}], but the steps cannot be counted, because "
            "the data creator returns an iterable and not a map-style data set. Put "
            f"{key!r} in config= yourself."
        )

    def __contains__(self, key: Any) -> bool:
        if key not in COUNTS:
            return key in self._config
        if key in self._config:
            count = self._config[key]
        elif self._counts is None:
            raise NotCountedYet
        else:
            count = self._counts.get(key)
        if count is not None and not self._is_closed:
            self._read[key] = count.item() if hasattr(count, "item") else count
        return count is not None or key in self._config

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self._config[key] = value

    def __reduce__(self) -> tuple[Any, ...]:
        """A scheduler that keeps its config saves it as a plain dict, with the counts it read."""
        return dict, (self._config | self._read,)

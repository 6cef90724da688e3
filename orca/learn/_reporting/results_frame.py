"""A pandas frame whose columns of losses and metrics are also found by other spellings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import pandas as pd


class _FindsOldKeys:
    """Translates old keys in `table[key]`, `table.key`, `table.get(key)` and `key in table`."""

    # pandas copies these attributes to the frames and rows that it derives from this one.
    _metadata: ClassVar[list[str]] = ["_old_keys"]
    _old_keys: Mapping[str, str] = {}

    def name_of(self, key: Any) -> Any:
        """Returns the name for an old key, or the names for a list. Anything else is unchanged."""
        if isinstance(key, list):
            return list(map(self.name_of, key))
        is_old = isinstance(key, str) and key in self._old_keys and key not in self.keys()
        return self._old_keys[key] if is_old else key

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self.name_of(key))  # type: ignore[misc]

    def __getattr__(self, key: str) -> Any:
        return super().__getattr__(self.name_of(key))  # type: ignore[misc]

    def __contains__(self, key: Any) -> bool:
        return bool(super().__contains__(self.name_of(key)))  # type: ignore[misc]

    @property
    def _constructor_sliced(self) -> Any:
        return _Row


class _Row(_FindsOldKeys, pd.Series):
    _metadata: ClassVar[list[str]] = [*pd.Series._metadata, "_old_keys"]

    @property
    def _constructor(self) -> Any:
        return _Row


class ResultsFrame(_FindsOldKeys, pd.DataFrame):
    """A DataFrame that shows `loss`, for example, and also finds that column as `train_loss`."""

    @classmethod
    def of(cls, table: pd.DataFrame, old_keys: Mapping[str, str]) -> ResultsFrame:
        frame = cls(table)
        frame._old_keys = old_keys
        return frame

    @property
    def _constructor(self) -> Any:
        return ResultsFrame

    @property
    def loc(self) -> Any:
        return _Indexer(self, super().loc)


class _Indexer:
    """Translates the column in `table.loc[rows, column]`, and leaves all else to pandas."""

    def __init__(self, table: ResultsFrame, indexer: Any) -> None:
        self._table, self._indexer = table, indexer

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, tuple) and len(key) == 2:
            key = key[0], self._table.name_of(key[1])
        return self._indexer[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._indexer[key] = value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._indexer(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._indexer, name)

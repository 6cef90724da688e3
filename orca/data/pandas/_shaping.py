"""The keywords that choose and arrange columns, alike for every format."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from pandas.api.types import is_integer, is_list_like, pandas_dtype

from learn.errors import ArgumentError
from orca.data.pandas._keywords import Keywords


@dataclass(frozen=True, kw_only=True)
class Shaping:
    usecols: Any = None
    in_given_order: bool = False  # of usecols
    dtype: Any = None
    converted: frozenset[Any] = frozenset()  # by the caller's own functions
    dates: Any = None
    date_format: Any = None
    dayfirst: bool = False
    index_col: Any = None
    squeeze: bool = False

    @staticmethod
    def of(keywords: Keywords, dates: str) -> Shaping:
        dtype, index_col = keywords.take("dtype"), keywords.take("index_col")
        if dtype is False:  # pandas' JSON reader: convert nothing
            dtype = None
        for kind in dtype.values() if isinstance(dtype, Mapping) else [dtype]:
            try:
                pandas_dtype(kind)
            except (TypeError, ValueError):
                raise ArgumentError(f"dtype holds {kind!r}, which is no pandas type.") from None
        shaping = Shaping(
            usecols=keywords.take("usecols"),
            dtype=dtype,
            dates=keywords.take(dates),
            date_format=keywords.take("date_format"),
            dayfirst=keywords.flag("dayfirst", default=False),
            index_col=None if index_col is False else index_col,
            squeeze=keywords.flag("squeeze", default=False),
        )
        if shaping.dates is True and shaping.index_col is None:
            raise ArgumentError(f"{dates}=True names no column. Pass {dates}=['a', 'b'].")
        return shaping

    def kept(self, columns: Sequence[Any]) -> list[Any]:
        if self.usecols is None:
            return list(columns)
        if callable(self.usecols):
            chosen = list(filter(self.usecols, columns))
        else:
            chosen = named(self.usecols, columns, "columns" if self.in_given_order else "usecols")
        if not chosen:
            raise ArgumentError(f"No column is chosen. The columns are {listed(columns)}.")
        return chosen if self.in_given_order else [name for name in columns if name in chosen]

    def dtypes(self, columns: Sequence[Any]) -> dict[Any, Any]:
        """By name. A position counts all the columns, also those that usecols leaves out."""
        if isinstance(self.dtype, Mapping):
            names = named(list(self.dtype), columns, "dtype")
            return dict(zip(names, self.dtype.values(), strict=True))
        return {} if self.dtype is None else dict.fromkeys(columns, self.dtype)

    def index(self, columns: Sequence[Any]) -> list[Any]:
        if self.index_col is None:
            return []
        return named(self.index_col, self.kept(columns), "index_col")

    def date_columns(self, columns: Sequence[Any]) -> list[Any]:
        if self.dates is None or isinstance(self.dates, bool):
            return self.index(columns) if self.dates else []
        return named(self.dates, self.kept(columns), "The list of dates")

    def arranged(self, frame: pd.DataFrame, index: list[Any]) -> pd.DataFrame | pd.Series:
        if index:
            frame = frame.set_index(index)
            frame.index.names = [None if str(n).startswith("Unnamed: ") else n for n in index]
        return frame.iloc[:, 0] if self.squeeze and frame.shape[1] == 1 else frame


def named(keys: Any, columns: Sequence[Any], argument: str) -> list[Any]:
    """The columns that these names or positions stand for."""
    names = []
    for key in keys if is_list_like(keys) else [keys]:
        if is_integer(key) and 0 <= key < len(columns):
            names.append(columns[key])
        elif key in columns:
            names.append(key)
        else:
            raise ArgumentError(
                f"{argument} has {key!r}, which is no column. The columns are {listed(columns)}."
            )
    return names


def listed(names: Iterable[Any]) -> str:
    shown = [repr(name)[:40] for name in names]
    return f"[{', '.join(shown[:20])}{', ...' if len(shown) > 20 else ''}]"

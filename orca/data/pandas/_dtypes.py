"""Gives every piece the column types that one read of all the rows would give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, pandas_dtype

from learn.errors import DataError
from orca.data.pandas._dates import Dates
from orca.data.pandas._numbers import Words, distinct, judge
from orca.data.pandas._shaping import Shaping

EXACT = 2**53  # a float holds every integer up to here


@dataclass(frozen=True, kw_only=True)
class Seen:
    """One column of one piece."""

    kind: str  # "none" if it holds no value
    dtype: Any
    first: Any = None
    has_null: bool = False
    is_large: bool = False  # it has an integer that a float would round
    is_whole: bool = True
    is_negative: bool = False
    count: int = 0
    words: Words | None = None
    distinct_numbers: frozenset[float] = frozenset()  # the first different ones


def survey(column: pd.Series) -> Seen:
    values, dtype = column.dropna(), column.dtype
    facts = {"dtype": dtype, "count": len(values), "has_null": len(values) < len(column)}
    if values.empty:
        return Seen(kind="none", **facts)
    if dtype.kind in "iuf":
        low, high = values.min(), values.max()
        is_large = dtype.kind != "f" and max(-int(low), int(high)) > EXACT
        is_whole = dtype.kind != "f" or (max(-low, high) <= EXACT and not (values % 1).any())
        facts["distinct_numbers"] = distinct(values)
        return Seen(
            kind="number", is_large=is_large, is_whole=is_whole, is_negative=low < 0, **facts
        )
    kind = infer_dtype(values)
    if kind != "string":
        return Seen(kind=kind, **facts)
    return Seen(kind=kind, first=values.iloc[0][:200], words=Words.of(values), **facts)


def integers(values: Sequence[int | None]) -> pd.Series:
    """Exactly, with gaps."""
    present = [value for value in values if value is not None]
    low, high = min(present), max(present)
    if low >= -(2**63) and high < 2**63:
        return pd.Series(pd.array(values, "Int64"))
    if low >= 0 and high < 2**64:
        filled = np.array([value or 0 for value in values], "uint64")
        return pd.Series(pd.arrays.IntegerArray(filled, np.array([v is None for v in values])))
    return pd.Series(values, dtype=object)


@dataclass(frozen=True, kw_only=True)
class Plan:
    dtypes: dict[Any, Any]  # of the columns that are kept, in order
    unconverted: frozenset[Any]
    casts: dict[Any, Any]
    dates: dict[Any, Dates]
    index: list[Any]
    renamed: dict[Any, Any] = field(default_factory=dict)  # the new names, by those in the files

    @staticmethod
    def of(
        columns: list[Any], surveys: list[dict[Any, Seen]], shaping: Shaping, *, is_text: bool
    ) -> Plan:
        asked, date_columns = shaping.dtypes(columns), shaping.date_columns(columns)
        absent = Seen(kind="none", dtype=np.dtype(float), has_null=True)
        dtypes, unconverted, casts, dates = {}, set(), {}, {}
        for name in shaping.kept(columns):
            seen = [found.get(name, absent) for found in surveys]
            holds_text = all(one.kind in ("none", "string") for one in seen)
            as_dates = holds_text and name in asked and pandas_dtype(asked[name]).kind == "M"
            if name in date_columns or as_dates:
                if not holds_text:
                    raise DataError(
                        f"Column {name!r} does not hold dates as text. Convert it after reading, "
                        "with pandas.to_datetime(column, unit=...)."
                    )
                first = next((one.first for one in seen if one.first), None)
                dates[name] = Dates.of(name, first, shaping)
                if as_dates:
                    casts[name] = asked[name]
            elif name in asked and not (is_text and _is_category(asked[name])):
                casts[name] = asked[name]
            elif is_text and name not in asked and name not in shaping.converted:
                numbers = sum(one.count for one in seen if one.kind == "number")
                different = {number for one in seen for number in one.distinct_numbers}
                judge(name, [one.words for one in seen if one.words], numbers, different)
            dtypes[name] = _common(name, seen, may_round=name in asked)
            if dtypes[name] is None:
                dtypes[name] = pd.Series([""]).dtype if is_text else np.dtype(object)
                unconverted.add(name)
        return Plan(
            dtypes=dtypes,
            unconverted=frozenset(unconverted),
            casts=casts,
            dates=dates,
            index=shaping.index(columns),
        )

    def applied(self, frame: pd.DataFrame) -> pd.DataFrame:
        frame = frame.rename(columns=self.renamed).reindex(columns=list(self.dtypes))
        for name, dtype in self.dtypes.items():
            column = frame[name]
            if isinstance(dtype, pd.CategoricalDtype):  # astype would keep the piece's own order
                frame[name] = column.astype(object).astype(dtype)
            elif column.dtype != dtype:
                column = column.astype(object) if column.isna().all() else column
                frame[name] = column.astype(dtype)
        for name, dates in self.dates.items():
            frame[name] = dates.parsed(frame[name])
        return cast(frame, self.casts)


def cast(frame: pd.DataFrame, dtypes: dict[Any, Any]) -> pd.DataFrame:
    for name, dtype in dtypes.items():
        column = frame[name]
        try:
            zone = getattr(pandas_dtype(dtype), "tz", None)
            if zone and column.dtype.kind == "M" and column.dt.tz is None:
                column = column.dt.tz_localize(zone)
            result = column.astype(dtype)
            are_numbers = column.dtype.kind in "iuf" and result.dtype.kind in "iu"
            if are_numbers and (result != column).any():
                raise ValueError("a value would change")
        except (TypeError, ValueError, OverflowError) as error:
            raise DataError(
                f"Column {name!r} cannot be {pandas_dtype(dtype)}: {error}. Pass another dtype. "
                "For integers with gaps, that is 'Int64'."
            ) from None
        frame[name] = result.mask(column.isna()) if dtype in (str, "str") else result
    return frame


def _common(name: Any, seen: list[Seen], *, may_round: bool) -> Any:
    """None for values of several kinds."""
    filled = [one for one in seen if one.kind != "none"] or seen
    dtypes, has_null = list(dict.fromkeys(o.dtype for o in filled)), any(o.has_null for o in seen)
    if len({one.kind for one in filled}) > 1:
        return None
    if all(isinstance(dtype, pd.CategoricalDtype) for dtype in dtypes) and len(dtypes) > 1:
        merged = pd.api.types.union_categoricals(
            [pd.Categorical([], dtype=dtype) for dtype in dtypes], True, ignore_order=True
        )
        return merged.dtype
    dtype = pd.concat([pd.Series([], dtype=dtype) for dtype in dtypes]).dtype
    if all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in dtypes):
        dtype = np.result_type(*dtypes)  # pandas 2 passes over empty Series
    if has_null and isinstance(dtype, np.dtype) and dtype.kind in "iub":
        dtype = np.dtype(object if dtype.kind == "b" else float)
    if dtype.kind != "f" or not any(one.is_large for one in filled):
        return dtype
    is_unsigned = any(one.dtype.kind == "u" for one in filled)
    if not all(one.is_whole for one in filled):
        if may_round:
            return None
        raise rounding(name)
    if is_unsigned and any(one.is_negative for one in filled):
        return None
    exact = "UInt64" if is_unsigned else "Int64"
    return pandas_dtype(exact if has_null else exact.lower())


def _is_category(dtype: Any) -> bool:
    return isinstance(dtype, str) and dtype == "category"


def rounding(name: Any) -> DataError:
    return DataError(
        f"Column {name!r} has both fractions and integers above 2^53, which a float would round. "
        f"Pass dtype={{{name!r}: str}} to keep them, or dtype={{{name!r}: float}} to round them."
    )

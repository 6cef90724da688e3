"""The columns of pandas shards, and the one form that holds them all."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from learn.errors import DataError

# A float64 holds every integer up to this one.
EXACT_IN_FLOAT = 2**53


class Column(NamedTuple):
    name: Hashable
    dtype: Any
    is_null: bool  # in every row, so that its dtype says nothing
    is_wide: bool  # it has an integer that a float would round
    is_text: bool


class Form(NamedTuple):
    """Small, and equal for shards that are alike."""

    columns: tuple[Column, ...]
    is_empty: bool


def form_of(shard: pd.DataFrame | pd.Series) -> Form:
    frame = shard.to_frame(0) if isinstance(shard, pd.Series) else shard
    return Form(tuple(_column(name, values) for name, values in frame.items()), not len(frame))


def common(forms: Sequence[Form]) -> dict[Hashable, Any]:
    """The dtypes of the concatenated frame. Empty shards and all-null columns have no vote."""
    forms = [form for form in forms if not form.is_empty] or forms
    found: dict[Hashable, list[Column]] = {}
    for form in forms:
        names = pd.Index([column.name for column in form.columns])
        if names.has_duplicates:
            raise DataError(
                f"A shard has several columns named {names[names.duplicated()].tolist()[0]!r}. "
                "Rename them with transform_shard."
            )
        for column in form.columns:
            found.setdefault(column.name, []).append(column)
    return {name: _dtype(columns, len(forms)) for name, columns in found.items()}


def conform(frame: pd.DataFrame, dtypes: dict[Hashable, Any]) -> pd.DataFrame:
    if list(frame.dtypes.items()) == list(dtypes.items()):
        return frame
    columns = {name: _cast(frame.get(name), dtype, len(frame)) for name, dtype in dtypes.items()}
    return pd.DataFrame(columns, index=range(len(frame))).set_axis(frame.index)


def empty(dtypes: dict[Hashable, Any]) -> pd.DataFrame:
    return conform(pd.DataFrame(), dtypes)


def nullable(dtype: np.dtype) -> Any:
    """pandas's integer dtype of the same width that has a null."""
    return pd.array(np.empty(0, dtype)).dtype


def _column(name: Hashable, values: pd.Series) -> Column:
    is_integer = isinstance(values.dtype, np.dtype) and values.dtype.kind in "iu"
    known = values.iloc[:1].dropna()
    known = known if len(known) else values.dropna()
    if not len(known):
        return Column(name, values.dtype, True, False, False)
    is_wide = is_integer and max(-int(values.min()), int(values.max())) > EXACT_IN_FLOAT
    return Column(name, values.dtype, False, is_wide, isinstance(known.iloc[0], str))


def _dtype(columns: list[Column], forms: int) -> Any:
    voters = [column for column in columns if not column.is_null]
    dtypes = list(dict.fromkeys(column.dtype for column in voters or columns[:1]))
    dtype = dtypes[0] if len(dtypes) == 1 else _promoted(dtypes)
    has_nulls = len(columns) < forms or 0 < len(voters) < len(columns)
    if not has_nulls or not isinstance(dtype, np.dtype) or dtype.kind not in "iub":
        return dtype
    if dtype.kind == "b":
        return np.dtype(object)
    return nullable(dtype) if any(c.is_wide for c in voters) else np.dtype(np.float64)


def _promoted(dtypes: list[Any]) -> Any:
    if all(isinstance(dtype, pd.CategoricalDtype) for dtype in dtypes):
        dtypes = [dtype.categories.dtype for dtype in dtypes]
        if len(set(dtypes)) == 1 and dtypes[0].kind in "iub":  # a category may be missing
            return nullable(dtypes[0])
    try:
        return pd.concat([pd.DataFrame({0: pd.Series(dtype=dtype)}) for dtype in dtypes])[0].dtype
    except (TypeError, ValueError):
        return np.dtype(object)


def _cast(values: pd.Series | None, dtype: Any, rows: int) -> pd.Series:
    if values is None or (values.dtype != dtype and values.isna().all()):
        return pd.Series(dtype=dtype).reindex(range(rows))
    return values.astype(dtype).reset_index(drop=True)

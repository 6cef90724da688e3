"""The schema of one pandas shard, and the dtypes that hold the values of all shards."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from learn.errors import DataError

MAX_EXACT_INTEGER = 2**53  # A float64 holds every integer up to this one.


class ColumnSchema(NamedTuple):
    name: Hashable
    dtype: Any
    is_all_null: bool = False  # If so, its dtype is an accident.
    has_large_integer: bool = False  # one that a float would round
    is_text: bool = False

    @staticmethod
    def of(name: Hashable, values: pd.Series) -> ColumnSchema:
        non_null = values.iloc[:1].dropna()  # The first row usually saves a scan of the column.
        non_null = non_null if len(non_null) else values.dropna()
        if not len(non_null):
            return ColumnSchema(name, values.dtype, is_all_null=True)
        is_integer = isinstance(values.dtype, np.dtype) and values.dtype.kind in "iu"
        is_large = is_integer and max(-int(values.min()), int(values.max())) > MAX_EXACT_INTEGER
        is_text = isinstance(non_null.iloc[0], str)
        return ColumnSchema(name, values.dtype, has_large_integer=is_large, is_text=is_text)


class FrameSchema(NamedTuple):
    """The columns of one shard. It is hashable, so the driver keeps only the distinct schemas."""

    columns: tuple[ColumnSchema, ...]
    is_empty: bool

    @staticmethod
    def of(shard: pd.DataFrame | pd.Series) -> FrameSchema:
        frame = shard.to_frame(0) if isinstance(shard, pd.Series) else shard
        columns = tuple(ColumnSchema.of(name, values) for name, values in frame.items())
        return FrameSchema(columns, is_empty=not len(frame))


def common_dtypes(schemas: Sequence[FrameSchema]) -> dict[Hashable, Any]:
    """Returns the dtypes of the concatenated frame, ignoring empty shards and all-null columns."""
    schemas = [schema for schema in schemas if not schema.is_empty] or schemas
    by_name: dict[Hashable, list[ColumnSchema]] = {}
    for schema in schemas:
        names = pd.Index([column.name for column in schema.columns])
        if names.has_duplicates:
            raise DataError(
                f"A shard has several columns named {names[names.duplicated()].tolist()[0]!r}. "
                "Rename them with transform_shard."
            )
        for column in schema.columns:
            by_name.setdefault(column.name, []).append(column)
    return {name: _common_dtype(columns, len(schemas)) for name, columns in by_name.items()}


def conform(frame: pd.DataFrame, dtypes: dict[Hashable, Any]) -> pd.DataFrame:
    """Returns the frame with exactly these columns and dtypes. A missing column is all nulls."""
    if list(frame.dtypes.items()) == list(dtypes.items()):
        return frame
    columns = {name: _cast(frame.get(name), dtype, len(frame)) for name, dtype in dtypes.items()}
    return pd.DataFrame(columns, index=range(len(frame))).set_axis(frame.index)


def _common_dtype(columns: list[ColumnSchema], num_schemas: int) -> Any:
    with_values = [column for column in columns if not column.is_all_null]
    dtypes = list(dict.fromkeys(column.dtype for column in with_values or columns[:1]))
    dtype = dtypes[0] if len(dtypes) == 1 else _promote(dtypes)
    needs_nulls = len(columns) < num_schemas or 0 < len(with_values) < len(columns)
    if not needs_nulls or not isinstance(dtype, np.dtype) or dtype.kind not in "iub":
        return dtype
    if dtype.kind == "b":
        return np.dtype(object)
    is_large = any(column.has_large_integer for column in with_values)
    return _nullable(dtype) if is_large else np.dtype(np.float64)


def _promote(dtypes: list[Any]) -> Any:
    """Returns the dtype that `pandas.concat` gives to columns of these dtypes."""
    if all(isinstance(dtype, pd.CategoricalDtype) for dtype in dtypes):
        dtypes = [dtype.categories.dtype for dtype in dtypes]
        if len(set(dtypes)) == 1 and dtypes[0].kind in "iub":  # A categorical may hold nulls.
            return _nullable(dtypes[0])
    try:
        return pd.concat([pd.DataFrame({0: pd.Series(dtype=dtype)}) for dtype in dtypes])[0].dtype
    except (TypeError, ValueError):
        return np.dtype(object)


def _nullable(dtype: np.dtype) -> Any:
    """Returns pandas' nullable counterpart of a NumPy dtype, such as Int32 for int32."""
    return pd.array(np.empty(0, dtype)).dtype


def _cast(values: pd.Series | None, dtype: Any, num_rows: int) -> pd.Series:
    if values is None or (values.dtype != dtype and values.isna().all()):
        return pd.Series(dtype=dtype).reindex(range(num_rows))
    return values.astype(dtype).reset_index(drop=True)

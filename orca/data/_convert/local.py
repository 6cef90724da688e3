"""pandas frames and NumPy arrays as Arrow tables."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from learn.data.arrow_types import is_list
from learn.data.columns import ColumnGroup, Selection
from learn.errors import ArgumentError, DataError
from orca.data._convert.selection import AllColumns, ColumnArguments

_FORMS = "(x, y), (x, y, weights) or {'x': x, 'y': y}"


def is_local(data: Any) -> bool:
    return isinstance(data, pd.DataFrame | Mapping | list | tuple) or hasattr(data, "__array__")


def table_of(data: Any, columns: ColumnArguments, *, labelled: bool) -> tuple[pa.Table, Selection]:
    if not isinstance(data, pd.DataFrame):
        return arrays_table(data, columns, labelled=labelled)
    selection = columns.resolve([str(name) for name in data.columns])
    return frame_table(data, selection.names), selection


def plain(name: str, column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Without extension types, such as tensors, and without lists of fixed size."""
    if not isinstance(column.type, pa.BaseExtensionType):
        return column.cast(_with_plain_lists(column.type))
    arrays = []
    for chunk in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
        is_arrows = isinstance(chunk, pa.FixedShapeTensorArray)
        if len(chunk) and chunk.null_count:
            arrays.append(_arrow(name, chunk.to_pylist()))
        elif len(chunk):
            values = chunk.to_numpy_ndarray() if is_arrows else chunk.to_numpy(zero_copy_only=False)
            arrays.append(_arrow(name, values))
    return pa.chunked_array(arrays, None if arrays else pa.null())


def frame_table(frame: pd.DataFrame, names: list[str]) -> pa.Table:
    places = {str(label): place for place, label in enumerate(frame.columns)}
    return pa.table({name: _arrow(name, frame.iloc[:, places[name]]) for name in names})


def arrays_table(
    data: Any, columns: ColumnArguments, *, labelled: bool
) -> tuple[pa.Table, Selection]:
    """Each of x and y is an array, or a list, tuple or dict of them."""
    if isinstance(data, Mapping) and (
        columns.names_arrays_in(data) or isinstance(columns, AllColumns)
    ):
        arrays = {str(name): array for name, array in data.items()}
        selection = columns.resolve(list(arrays))
        return _table({name: arrays[name] for name in selection.names}), selection
    for argument in ("feature_cols", "label_cols", "weight_col"):
        if getattr(columns, argument) is not None and not isinstance(data, Mapping):
            raise ArgumentError(f"{argument}= is for data with columns. Give arrays as {_FORMS}.")

    x, y, weights = _parts(data, columns, labelled)
    arrays = {} if weights is None else {"weight": weights}
    features, labels = _groups("x", x, arrays), _groups("y", y, arrays)
    if not features or (columns.needs_labels and not labels):
        raise ArgumentError(f"Give arrays as {_FORMS}: {'y' if features else 'x'} is missing.")
    return _table(arrays), columns.select(features, labels, None if weights is None else "weight")


def _parts(data: Any, columns: ColumnArguments, labelled: bool) -> tuple[Any, Any, Any]:
    if isinstance(data, Mapping):
        if "x" not in data and not labelled:
            return data, None, None
        if columns.weight_col is not None and columns.weight_col not in data:
            raise ArgumentError(
                f"weight_col= names {columns.weight_col!r}, not one of {list(data)}."
            )
        return data.get("x"), data.get("y") if labelled else None, data.get(columns.weight_col)
    if not labelled or not isinstance(data, list | tuple):
        return data, None, None
    if len(data) not in (2, 3):
        raise ArgumentError(f"Give arrays as {_FORMS}, not as {len(data)} items.")
    return data[0], data[1], data[2] if len(data) == 3 else None


def _groups(role: str, given: Any, arrays: dict[str, Any]) -> tuple[ColumnGroup, ...]:
    """Adds the arrays under the names that `transform=` sees: x, or x0, x1, or a dict's keys."""
    if given is None:
        return ()
    if isinstance(given, Mapping):
        names = tuple(f"{role}.{key}" if str(key) in arrays else str(key) for key in given)
        arrays.update(zip(names, given.values(), strict=True))
        return (ColumnGroup(names, "dict", tuple(map(str, given))),)
    if isinstance(given, list | tuple) and given and all(hasattr(a, "shape") for a in given):
        arrays.update({f"{role}{number}": array for number, array in enumerate(given)})
        return tuple(ColumnGroup((f"{role}{number}",)) for number in range(len(given)))
    arrays[role] = given
    return (ColumnGroup((role,)),)


def _table(arrays: dict[str, Any]) -> pa.Table:
    converted = {name: _arrow(name, array) for name, array in arrays.items()}
    if len({len(array) for array in converted.values()}) > 1:
        lengths = {name: len(array) for name, array in converted.items()}
        raise DataError(f"The arrays must have the same number of rows, and have {lengths}.")
    return pa.table(converted)


def _arrow(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    try:
        if isinstance(values, pd.Series) and not isinstance(values.dtype, np.dtype):
            return plain(name, pa.array(values))
        if isinstance(values, list | tuple):
            return pa.array([_cell(cell) for cell in values])
        array = np.asarray(values)
        if not array.ndim:
            raise TypeError(f"a {type(values).__name__} has no rows")
        flat = array.reshape(-1)
        # Not from_pandas, which would make NaN a null.
        nested = pa.array([_cell(cell) for cell in flat] if flat.dtype == object else flat)
        for axis in range(array.ndim - 1, 0, -1):
            offsets = np.arange(math.prod(array.shape[:axis]) + 1) * array.shape[axis]
            nested = pa.LargeListArray.from_arrays(offsets, nested)
        return nested
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise DataError(
            f"Column {name!r} cannot be read as values of one type: {error}. Convert it to "
            "numbers, text or arrays of numbers first."
        ) from None


def _with_plain_lists(kind: pa.DataType) -> pa.DataType:
    """No lists of fixed size: from a slice of nested ones, Arrow's `take` reads out of bounds."""
    return pa.large_list(_with_plain_lists(kind.value_type)) if is_list(kind) else kind


def _cell(cell: Any) -> Any:
    if hasattr(cell, "toArray"):  # a Spark ML vector, from toPandas()
        return cell.toArray()
    if hasattr(cell, "__array__") and not isinstance(cell, np.generic):
        return cell.tolist() if (cell := np.asarray(cell)).ndim != 1 else cell
    return None if cell is pd.NA else cell

"""Arrow columns as NumPy, in forms that can be gathered by row."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from learn.data import arrow_types as types


@dataclass(frozen=True)
class SparseRows:
    """Compressed rows, made dense a batch at a time: a hashed text row is 1 MB when dense."""

    width: int
    offsets: np.ndarray  # (rows + 1,)
    indices: np.ndarray
    values: np.ndarray

    def take(self, rows: np.ndarray) -> np.ndarray:
        starts, counts = self.offsets[rows], self.offsets[rows + 1] - self.offsets[rows]
        entries = np.repeat(starts, counts) + _counting_up(counts)
        dense = np.zeros((len(rows), self.width), self.values.dtype)
        dense[np.repeat(np.arange(len(rows)), counts), self.indices[entries]] = self.values[entries]
        return dense


Column = np.ndarray | SparseRows | dict[str, "Column"]
Value = np.ndarray | dict[str, "Value"]


def gather(column: Column, rows: np.ndarray) -> Value:
    """A fresh, writable copy of these rows."""
    if isinstance(column, dict):
        return {key: gather(member, rows) for key, member in column.items()}
    return column.take(rows) if isinstance(column, SparseRows) else column.take(rows, axis=0)


def decode(column: pa.Array | pa.ChunkedArray, floats: np.dtype | None = None) -> Column:
    """Rows on axis 0. Ragged rows and nulls give an object array, but a null float is NaN."""
    array = types.contiguous(column)
    kind = array.type
    if array.null_count:
        return _with_nulls(array)
    if types.is_vector(kind):
        return _vectors(array, floats)
    if pa.types.is_map(kind):
        return _maps(array, floats)
    if types.is_list(kind):
        return _lists(array, floats)
    if pa.types.is_struct(kind):
        return _objects(array.to_pylist())
    values = types.to_numpy(array)
    if floats is not None and values.dtype.kind == "f":
        return values.astype(floats, copy=False)
    return values


def _with_nulls(array: pa.Array) -> np.ndarray:
    kind = array.type
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind) or pa.types.is_temporal(kind):
        return types.to_numpy(array)
    result = np.full(len(array), None, object)
    if array.null_count < len(array):
        present = array.drop_null()
        result[types.to_numpy(array.is_valid())] = _rows(decode(present), len(present))
    return result


def _lists(array: pa.Array, floats: np.dtype | None) -> np.ndarray:
    sizes = types.to_numpy(pc.list_value_length(array))
    flat = array.flatten()
    values = decode(flat, floats)
    if not isinstance(values, np.ndarray):
        values = _rows(values, len(flat))
    if len(sizes) and sizes.min() != sizes.max():
        return _objects(np.split(values, np.cumsum(sizes)[:-1]))
    return values.reshape(len(sizes), sizes[0] if len(sizes) else 0, *values.shape[1:])


def _vectors(array: pa.StructArray, floats: np.dtype | None) -> Column:
    sizes = types.vector_sizes(array)
    values = types.to_numpy(array.field("values").flatten()).astype(
        floats or np.float64, copy=False
    )
    is_dense = types.to_numpy(array.field("type")) == 1
    width = int(sizes.max(initial=0))
    is_regular = bool((sizes == width).all())
    if is_regular and is_dense.all():
        return values.reshape(len(array), width)

    counts = types.to_numpy(pc.list_value_length(array.field("values"))).astype(np.int64)
    indices = _counting_up(counts).astype(np.int32)  # right for the dense rows
    stored = array.field("indices").filter(pa.array(~is_dense)).flatten()
    indices[np.repeat(~is_dense, counts)] = types.to_numpy(stored)
    rows = SparseRows(width, np.concatenate([[0], np.cumsum(counts)]), indices, values)
    if not is_regular:
        return _objects([rows.take(np.array([i]))[0, :size] for i, size in enumerate(sizes)])
    # Mostly full rows, as VectorAssembler makes, are quicker to gather and hardly larger dense.
    return rows.take(np.arange(len(array))) if 4 * len(values) >= len(array) * width else rows


def _maps(array: pa.MapArray, floats: np.dtype | None) -> Column:
    sizes, keys, items = types.map_parts(array)
    names = sorted(pc.unique(keys).to_pylist())
    # A dict with no keys would not tell a transform how many rows there are.
    if (sizes != len(names)).any() or (not names and floats is None):
        return _objects([dict(entries) for entries in array.to_pylist()])
    return {name: decode(items.filter(pc.equal(keys, name)), floats) for name in names}


def _rows(column: Column, count: int) -> np.ndarray:
    """One object for each row."""
    if isinstance(column, dict):
        members = {key: _rows(member, count) for key, member in column.items()}
        return _objects([{key: rows[i] for key, rows in members.items()} for i in range(count)])
    dense = column.take(np.arange(count)) if isinstance(column, SparseRows) else column
    return dense.astype(object) if dense.ndim == 1 else _objects(list(dense))


def _objects(rows: list) -> np.ndarray:
    return np.fromiter(rows, object, len(rows))


def _counting_up(counts: np.ndarray) -> np.ndarray:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)

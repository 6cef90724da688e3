"""The type that holds a model's predictions, and the functions that join and reshape them.

An output is an array with the rows on its first axis, or lists and dicts of such arrays.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from learn.errors import DataError

# The shape of one row. None stands for an axis whose length differs between rows.
RowShape = tuple[int | None, ...]


@dataclass(frozen=True)
class Ragged:
    """An array whose rows differ in length, as when a model returns a score for each token."""

    rows: np.ndarray  # A 1-D object array that holds one array per row.
    row_shape: RowShape
    dtype: np.dtype

    @staticmethod
    def of(rows: Iterable[np.ndarray], row_shape: RowShape, dtype: np.dtype) -> Ragged:
        return Ragged(np.fromiter(rows, object), row_shape, dtype)

    @property
    def shape(self) -> tuple[Any, ...]:
        return len(self.rows), *self.row_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice | np.ndarray) -> Ragged:
        return replace(self, rows=self.rows[index])

    def copy(self) -> Ragged:
        return replace(self, rows=self.rows.copy())


Array = np.ndarray | Ragged
Output = Array | list[Any] | dict[str, Any]  # Lists and dicts hold further outputs.


def map_arrays(function: Callable[[Any], Any], output: Any) -> Any:
    """Applies `function` to every array. Tuples become lists, and dict keys become strings."""
    if isinstance(output, Mapping):
        return {str(key): map_arrays(function, member) for key, member in output.items()}
    if isinstance(output, list | tuple):
        return [map_arrays(function, member) for member in output]
    return function(output)


def arrays_of(output: Output) -> list[Array]:
    """Flattens a nested output into the list of its arrays."""
    arrays: list[Array] = []
    map_arrays(arrays.append, output)
    return arrays


def with_arrays(output: Output, arrays: Iterable[Array]) -> Output:
    """Nests `arrays` in the same lists and dicts as `output`. This undoes `arrays_of`."""
    remaining = iter(arrays)
    return map_arrays(lambda _: next(remaining), output)


def row_shapes(output: Output) -> tuple[RowShape, ...]:
    return tuple(array.shape[1:] for array in arrays_of(output))


def rows_of(array: Array) -> np.ndarray:
    return array.rows if isinstance(array, Ragged) else array


def to_numpy(output: Output) -> Any:
    """Converts each Ragged to an object array, or to a regular array if its rows have one shape."""

    def convert(array: Array) -> np.ndarray:
        is_regular = isinstance(array, Ragged) and len({row.shape for row in array.rows}) == 1
        return np.stack(list(rows_of(array))) if is_regular else rows_of(array)

    return map_arrays(convert, output)


def without_unit_axes(array: np.ndarray, rows: int) -> np.ndarray:
    """Removes the axes of size 1 after the batch axis, as `predict` does for a torch model."""
    if rows == 1:  # The model's own squeeze() may have removed the batch axis too.
        return array.squeeze()[None]
    return array.squeeze(tuple(axis for axis in range(1, array.ndim) if array.shape[axis] == 1))


def empty_array(shape: RowShape, dtype: np.dtype) -> Array:
    """Returns an array of zero rows with the given row shape."""
    sizes: Any = (0, *shape)
    return Ragged.of([], shape, dtype) if None in shape else np.empty(sizes, dtype)


def flatten_rows(array: Array) -> tuple[np.ndarray, Array]:
    """Returns the length of each row, and the items of all rows concatenated."""
    if isinstance(array, np.ndarray):
        rows, length, *rest = array.shape
        return np.full(rows, length), array.reshape(rows * length, *rest)
    lengths = np.fromiter(map(len, array.rows), int)
    if None in (inner := array.row_shape[1:]):
        return lengths, Ragged.of((x for row in array.rows for x in row), inner, array.dtype)
    return lengths, np.concatenate([empty_array(inner, array.dtype), *array.rows])


def concatenate(outputs: Sequence[Output]) -> Output:
    """Joins the rows of several batches. Arrays whose rows differ in shape become a Ragged."""

    def join(parts: tuple[Array, ...]) -> Array:
        shape = common_shape(part.shape[1:] for part in parts)
        if None not in shape:
            return np.concatenate([rows_of(part) for part in parts])
        rows = (row for part in parts for row in rows_of(with_unit_axes(part, shape)))
        return Ragged.of(rows, shape, np.result_type(*{part.dtype for part in parts}))

    structures = {repr(map_arrays(lambda _: ..., output)) for output in outputs}
    if len(structures) > 1:
        raise DataError(
            "The model returns other outputs for some batches than for others. Have it return "
            "the same tensors, in the same order and under the same keys, for every batch."
        )
    return with_arrays(outputs[0], map(join, zip(*map(arrays_of, outputs), strict=True)))


def common_shape(shapes: Iterable[RowShape]) -> RowShape:
    """Merges row shapes into one, with None for each axis on which they differ.

    A shape with fewer axes is taken to have lost axes of length 1 to the model's `squeeze()`.
    """
    longest, *others = sorted(dict.fromkeys(shapes), key=len, reverse=True)
    for other in others:
        sizes = zip(longest, _insert_unit_axes(other, longest), strict=True)
        longest = tuple(first if first == second else None for first, second in sizes)
    return longest


def with_unit_axes(array: Array, shape: RowShape) -> Array:
    """Restores the axes of `shape` that the model squeezed out because their length was 1."""
    if array.ndim > len(shape):
        return array
    new_shape: Any = _insert_unit_axes(array.shape[1:], shape)
    if isinstance(array, Ragged):
        axes = tuple(axis for axis, size in enumerate(new_shape) if size == 1)
        return Ragged.of((np.expand_dims(row, axes) for row in array.rows), new_shape, array.dtype)
    return array.reshape(len(array), *new_shape)


def _insert_unit_axes(short: RowShape, full: RowShape) -> RowShape:
    """Inserts axes of length 1 into `short` so that it matches `full`.

    The variable axes of `full` are tried first, then all axes. An ambiguous match is an error.
    """
    if len(short) == len(full):
        return short
    variable_axes = [axis for axis, size in enumerate(full) if size is None]
    for axes in (variable_axes, range(len(full))):
        matches = set()
        for ones in itertools.combinations(axes, len(full) - len(short)):
            sizes = iter(short)
            shape = tuple(1 if axis in ones else next(sizes) for axis in range(len(full)))
            if all(a in ones or full[a] in (None, size) for a, size in enumerate(shape)):
                matches.add(shape)
        if len(matches) == 1:
            return matches.pop()
    raise DataError(
        f"The model's output changes shape between batches: a row has the shape {short} in one "
        f"and {full} in another. Axes of length 1 are dropped, and it is unclear which those were. "
        "Have the model return the same axes for every batch, and if two of them vary in length, "
        "pad each to at least 2."
    )

"""A model's predictions: arrays with rows on their first axis, nested in lists and dicts."""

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
    """Rows of different lengths, such as a score for each token. It is indexed like an array."""

    rows: np.ndarray  # (n,) objects, each an array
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
Output = Array | list[Any] | dict[str, Any]  # The members are outputs too.


def map_arrays(function: Callable[[Any], Any], output: Any) -> Any:
    """Returns the same nesting in lists and dicts, with `function` applied to all that it holds."""
    if isinstance(output, Mapping):
        return {str(key): map_arrays(function, member) for key, member in output.items()}
    if isinstance(output, list | tuple):
        return [map_arrays(function, member) for member in output]
    return function(output)


def arrays_of(output: Output) -> list[Array]:
    """Returns the arrays at any depth, in order."""
    arrays: list[Array] = []
    map_arrays(arrays.append, output)
    return arrays


def with_arrays(output: Output, arrays: Iterable[Array]) -> Output:
    """Returns the same nesting around other arrays."""
    remaining = iter(arrays)
    return map_arrays(lambda _: next(remaining), output)


def row_shapes(output: Output) -> tuple[RowShape, ...]:
    return tuple(array.shape[1:] for array in arrays_of(output))


def rows_of(array: Array) -> np.ndarray:
    return array.rows if isinstance(array, Ragged) else array


def to_numpy(output: Output) -> Any:
    """Turns each Ragged into an object array of its rows, or a plain one if they have one shape."""

    def plain(array: Array) -> np.ndarray:
        is_even = isinstance(array, Ragged) and len({row.shape for row in array.rows}) == 1
        return np.stack(list(rows_of(array))) if is_even else rows_of(array)

    return map_arrays(plain, output)


def empty_array(shape: RowShape, dtype: np.dtype) -> Array:
    sizes: Any = (0, *shape)
    return Ragged.of([], shape, dtype) if None in shape else np.empty(sizes, dtype)


def concatenate(outputs: Sequence[Output]) -> Output:
    """Joins the rows of several batches. Arrays whose rows differ in shape become a Ragged."""

    def joined(parts: tuple[Array, ...]) -> Array:
        shape = common_shape(part.shape[1:] for part in parts)
        if None not in shape:
            return np.concatenate([rows_of(part) for part in parts])
        rows = (row for part in parts for row in rows_of(with_unit_axes(part, shape)))
        return Ragged.of(rows, shape, np.result_type(*{part.dtype for part in parts}))

    nestings = {repr(map_arrays(lambda _: ..., output)) for output in outputs}
    if len(nestings) > 1:
        raise DataError(
            "The model returns other outputs for some batches than for others. Have it return "
            "the same tensors, in the same order and under the same keys, for every batch."
        )
    return with_arrays(outputs[0], map(joined, zip(*map(arrays_of, outputs), strict=True)))


def common_shape(shapes: Iterable[RowShape]) -> RowShape:
    """Returns a shape that covers all of these, some of which may have lost axes of length 1."""
    longest, *others = sorted(dict.fromkeys(shapes), key=len, reverse=True)
    for other in others:
        sizes = zip(longest, _with_ones(other, longest), strict=True)
        longest = tuple(first if first == second else None for first, second in sizes)
    return longest


def with_unit_axes(array: Array, shape: RowShape) -> Array:
    """Puts back the axes of `shape` that were squeezed out where their length was 1."""
    if array.ndim > len(shape):
        return array
    restored: Any = _with_ones(array.shape[1:], shape)
    if isinstance(array, Ragged):
        added = tuple(axis for axis, size in enumerate(restored) if size == 1)
        return Ragged.of((np.expand_dims(row, added) for row in array.rows), restored, array.dtype)
    return array.reshape(len(array), *restored)


def _with_ones(short: RowShape, full: RowShape) -> RowShape:
    """Inserts axes of length 1 into `short` to match `full`, first at its variable axes."""
    if len(short) == len(full):
        return short
    variable = [axis for axis, size in enumerate(full) if size is None]
    for axes in (variable, range(len(full))):
        found = set()
        for ones in itertools.combinations(axes, len(full) - len(short)):
            sizes = iter(short)
            shape = tuple(1 if axis in ones else next(sizes) for axis in range(len(full)))
            if all(a in ones or full[a] in (None, size) for a, size in enumerate(shape)):
                found.add(shape)
        if len(found) == 1:
            return found.pop()
    raise DataError(
        f"The model's output changes shape between batches: a row has {short} in one and {full} "
        "in another, without its axes of length 1. Have the model return the same axes for every "
        "batch. If two of them vary in length, pad each to at least 2."
    )

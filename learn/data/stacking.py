"""Puts several columns side by side in one float array."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from learn.data.decode import decode
from learn.data.whole_numbers import check_exact
from learn.errors import DataError

# Stacking this many rows at a time keeps the strided writes inside the CPU's cache.
_STACK_ROWS = 1024
_FLOATS = {pa.float32(), pa.float64()}


class Stack:
    """Filled a table at a time, so that the tables need not all be held beside it."""

    def __init__(self, names: Sequence[str], rows: int, floats: np.dtype, held_as: str) -> None:
        """`held_as` is the float type in which the model gets the array, which may be narrower."""
        self._names, self._rows, self._filled, self._held_as = list(names), rows, 0, held_as
        self.widths: dict[str, int] = {}
        self.array = np.empty((0, 0), floats)

    def add(self, table: pa.Table) -> None:
        for piece in filter(len, table.select(self._names).to_batches()):
            parts = self._parts(piece)
            if not self._filled:
                width = sum(part.shape[1] for part in parts)
                self.array = np.empty((self._rows, width), self.array.dtype)
                # Plain float columns come as one part, and are each one wide.
                apart = len(parts) == len(self._names)
                self.widths = {
                    name: parts[n].shape[1] if apart else 1 for n, name in enumerate(self._names)
                }
            out = self.array[self._filled : self._filled + len(piece)]
            for start in range(0, len(piece), _STACK_ROWS):
                rows = slice(start, start + _STACK_ROWS)
                np.concatenate([part[rows] for part in parts], 1, out[rows], casting="unsafe")
            self._filled += len(piece)

    def _parts(self, piece: pa.RecordBatch) -> list[np.ndarray]:
        if _FLOATS.issuperset(piece.schema.types):  # in one call, where most tables take hundreds
            return [piece.to_tensor(null_to_nan=True, row_major=False).to_numpy()]
        values = dict(zip(self._names, map(decode, piece.columns), strict=True))
        return _stackable(self._names, values, self._held_as)


def stacked(
    names: Sequence[str], values: Mapping[str, Any], floats: np.dtype, held_as: str
) -> np.ndarray:
    parts = _stackable(names, values, held_as)
    return np.concatenate(parts, axis=1, dtype=floats, casting="unsafe")


def _stackable(names: Sequence[str], values: Mapping[str, Any], held_as: str) -> list[np.ndarray]:
    """Each column as (rows, width)."""
    parts = []
    for name in names:
        part = values[name]
        if not isinstance(part, np.ndarray) or part.ndim > 2 or part.dtype == object:
            raise DataError(
                f"Column {name!r} cannot be stacked with {list(names)}: only numbers, "
                "flat arrays and vectors can. Give the model a separate input for it."
            )
        cause = f"It is stacked into one {held_as} tensor"
        check_exact(repr(name), part, held_as, cause, "give the model a separate input for it")
        parts.append(part.reshape(len(part), -1))
    return parts

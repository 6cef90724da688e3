"""Puts several columns side by side in one float array."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from learn.decode import decode
from learn.errors import DataError

# Stacking this many rows at a time keeps the strided writes inside the CPU's cache.
_STACK_ROWS = 1024
_FLOATS = {pa.float32(), pa.float64()}


class Stack:
    """Filled a table at a time, so that the tables need not all be held beside it."""

    def __init__(self, names: Sequence[str], rows: int, floats: np.dtype) -> None:
        self._names, self._rows, self._filled = list(names), rows, 0
        self.array = np.empty((0, 0), floats)

    def add(self, table: pa.Table) -> None:
        for piece in filter(len, table.select(self._names).to_batches()):
            parts = self._parts(piece)
            if not self._filled:
                width = sum(part.shape[1] for part in parts)
                self.array = np.empty((self._rows, width), self.array.dtype)
            out = self.array[self._filled : self._filled + len(piece)]
            for start in range(0, len(piece), _STACK_ROWS):
                rows = slice(start, start + _STACK_ROWS)
                np.concatenate([part[rows] for part in parts], 1, out[rows], casting="unsafe")
            self._filled += len(piece)

    def _parts(self, piece: pa.RecordBatch) -> list[np.ndarray]:
        if _FLOATS.issuperset(piece.schema.types):  # in one call, where most tables take hundreds
            return [piece.to_tensor(null_to_nan=True, row_major=False).to_numpy()]
        values = dict(zip(self._names, map(decode, piece.columns), strict=True))
        return _stackable(self._names, values, self.array.dtype)


def stacked(names: Sequence[str], values: Mapping[str, Any], floats: np.dtype) -> np.ndarray:
    parts = _stackable(names, values, floats)
    return np.concatenate(parts, axis=1, dtype=floats, casting="unsafe")


def _stackable(
    names: Sequence[str], values: Mapping[str, Any], floats: np.dtype
) -> list[np.ndarray]:
    """Each column as (rows, width)."""
    parts = []
    for name in names:
        part = values[name]
        if not isinstance(part, np.ndarray) or part.ndim > 2 or part.dtype == object:
            raise DataError(
                f"Column {name!r} cannot be stacked with {list(names)}: only numbers, "
                "flat arrays and vectors can. Give the model a separate input for it."
            )
        if part.dtype.kind in "iu":
            _warn_if_rounded(name, part, floats)
        parts.append(part.reshape(len(part), -1))
    return parts


def _warn_if_rounded(name: str, integers: np.ndarray, floats: np.dtype) -> None:
    limit = 2 ** (np.finfo(floats).nmant + 1)
    large = integers[(integers > limit) | (integers < -limit)]
    with np.errstate(invalid="ignore", over="ignore"):
        rounded = (large.astype(floats).astype(integers.dtype) != large).any()
    if rounded:
        warnings.warn(
            f"Column {name!r} has integers that {floats} cannot hold exactly, and is stacked into "
            f"a {floats} tensor. Give the model a separate input for it to keep them exact.",
            stacklevel=1,
        )

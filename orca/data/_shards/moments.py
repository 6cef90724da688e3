"""The statistics of a matrix's columns, in a form that can be merged across shards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from learn.errors import DataError


class Moments(NamedTuple):
    """Each has a value for each column. NaN is left out."""

    known: np.ndarray
    mean: np.ndarray
    squares: np.ndarray  # about the mean, which keeps its digits when the mean is large
    low: np.ndarray
    high: np.ndarray

    @staticmethod
    def of(matrix: np.ndarray) -> Moments:
        values = matrix.astype(np.float64)
        if np.isinf(values).any():
            raise DataError("inputCol has an infinite value, which cannot be scaled. Replace it.")
        known = np.count_nonzero(~np.isnan(values), axis=0)
        mean = np.nansum(values, axis=0) / np.maximum(known, 1)
        squares = np.nansum((values - mean) ** 2, axis=0)
        return Moments(known, mean, squares, np.fmin.reduce(values), np.fmax.reduce(values))

    @staticmethod
    def of_all(parts: Sequence[Moments]) -> Moments:
        if len(widths := {len(part.mean) for part in parts}) > 1:
            raise DataError(f"inputCol has rows of {sorted(widths)} values. Give them one length.")
        known, means, squares, lows, highs = map(np.array, zip(*parts, strict=True))
        mean = (known * means).sum(axis=0) / np.maximum(known.sum(axis=0), 1)
        total = (squares + known * (means - mean) ** 2).sum(axis=0)
        return Moments(known.sum(axis=0), mean, total, np.fmin.reduce(lows), np.fmax.reduce(highs))

    @property
    def std(self) -> np.ndarray:
        """The sample's. Exactly 0 for a constant, whatever rounding has left in `squares`."""
        variance = self.squares / np.maximum(self.known - 1, 1)
        return np.where(self.high > self.low, np.sqrt(variance), 0.0)

"""Computes means and standard deviations from exact sums, which no order of addition can change."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

# The products of two such digits, summed over this many values, fit a double's 53 bits exactly.
_DIGIT_BITS = 19
_VALUES_AT_ONCE = 1 << 15
_SMALLEST_EXPONENT = -1074  # of a double


class Statistics(NamedTuple):
    """Describes the values of a numeric column that are not null. Times count in seconds."""

    mean: float
    std: float  # of the population, as in scikit-learn's StandardScaler
    rows: int


@dataclass(frozen=True)
class Moments:
    """The number of some values, with their exact sum and the exact sum of their squares."""

    count: int = 0
    total: Fraction = Fraction(0)
    squares: Fraction = Fraction(0)

    @staticmethod
    def of(values: np.ndarray) -> Moments:
        """Sums finite doubles."""
        starts = range(0, len(values), _VALUES_AT_ONCE)
        return Moments.merge([_sum_exactly(values[i : i + _VALUES_AT_ONCE]) for i in starts])

    @staticmethod
    def merge(parts: Sequence[Moments]) -> Moments:
        return Moments(
            sum(part.count for part in parts),
            sum((part.total for part in parts), Fraction(0)),
            sum((part.squares for part in parts), Fraction(0)),
        )

    def statistics(self) -> Statistics:
        if not self.count:
            return Statistics(0.0, 0.0, 0)
        mean = self.total / self.count
        variance = self.squares / self.count - mean**2
        # The root is taken of an integer, because the variance may be out of a double's range.
        scale = 2 ** (64 - _SMALLEST_EXPONENT)
        return Statistics(float(mean), math.isqrt(int(variance * scale**2)) / scale, self.count)


def _sum_exactly(values: np.ndarray) -> Moments:
    """Writes each value as the sum of `digit * unit` over a few units, and sums the digits."""
    rest, digits, units = values, [], []
    while largest := float(np.abs(rest).max()):
        unit = math.ldexp(1.0, max(math.frexp(largest)[1] - _DIGIT_BITS, _SMALLEST_EXPONENT))
        digits.append(np.trunc(rest / unit))
        units.append(Fraction(unit))
        rest = rest - digits[-1] * unit
    total = squares = Fraction(0)
    for index, (digit, weight) in enumerate(zip(digits, units, strict=True)):
        total += int(digit.sum()) * weight
        for other in range(index + 1):
            product = int(np.einsum("i,i", digit, digits[other])) * weight * units[other]
            squares += product if other == index else 2 * product
    return Moments(len(values), total, squares)

import statistics
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from learn.preprocessing.moments import Moments


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=8))
def test_sums_are_exact_for_doubles_of_any_size(values):
    moments = Moments.of(np.array(values))
    assert moments.total == sum(map(Fraction, values))
    assert moments.squares == sum(Fraction(value) ** 2 for value in values)
    mean, std, rows = moments.statistics()
    assert (mean, rows) == (statistics.mean(values), len(values))
    assert std == pytest.approx(statistics.pstdev(values), rel=1e-15, abs=1e-323)


def test_sums_stay_exact_over_many_values_that_use_every_bit():
    integers = 2**53 - 1 - np.random.default_rng(0).integers(0, 1000, 70_000)
    moments = Moments.of(integers.astype(float))
    assert moments.total == sum(integers.tolist())
    assert moments.squares == sum(value**2 for value in integers.tolist())


def test_a_small_spread_around_a_large_mean_is_kept():
    values = 1e9 + np.random.default_rng(0).normal(0, 1e-3, 1000)
    assert Moments.of(values).statistics().std == pytest.approx((values - 1e9).std(), rel=1e-12)

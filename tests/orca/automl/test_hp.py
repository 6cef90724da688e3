"""Tests the distributions of a search space."""

import numpy as np
import pytest

from orca.automl import hp
from orca.errors import ArgumentError


def sample(domain):
    np.random.seed(0)
    return [domain.sample({}) for _ in range(300)]


@pytest.mark.parametrize(
    ("domain", "values"),
    [
        (hp.quniform(0, 1, 0.5), {0, 0.5, 1}),
        (hp.qloguniform(1, 3, 1, base=2), {1, 2, 3}),
        (hp.qrandn(10, 0.1, 5), {10}),
        (hp.randint(1, 4), {1, 2, 3}),
        (hp.qrandint(2, 6, 2), {2, 4, 6}),
        (hp.choice(range(2)), {0, 1}),
        (hp.sample_from(lambda: 7), {7}),
    ],
)
def test_a_discrete_domain_gives_just_its_values(domain, values):
    assert set(sample(domain)) == values


def test_the_continuous_domains_have_their_distributions():
    assert np.median(sample(hp.uniform(1, 100))) == pytest.approx(50, abs=8)
    assert np.median(sample(hp.loguniform(1, 100))) == pytest.approx(10, abs=4)
    assert np.std(sample(hp.randn(mean=5, std=3))) == pytest.approx(3, abs=0.4)


def test_choice_n_gives_each_subset_of_the_right_size():
    found = set(map(tuple, sample(hp.choice_n([1, "b", 3], 2, 3))))
    assert found == {(1, "b"), (1, 3), ("b", 3), (1, "b", 3)}


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (hp.uniform, (2, 1), "lower bound comes first"),
        (hp.loguniform, (0, 1), "greater than 0"),
        (hp.quniform, (0, 1, 0), "q must be positive"),
        (hp.randint, (1, 1), "leaves out its upper bound"),
        (hp.choice, ([],), "at least one value"),
        (hp.grid_search, ("relu",), "takes a list"),
        (hp.choice_n, ([1, 2], 1, 3), "there are 2 categories"),
    ],
)
def test_a_wrong_domain_is_refused(make, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        make(*arguments)

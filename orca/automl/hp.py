"""The values of a search space. Each is one of Ray Tune's, so any `tune.Tuner` takes it too."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from ray import tune
from ray.tune.search.sample import Domain

from learn.errors import ArgumentError
from orca.learn import _arguments as arguments

__all__ = [
    "choice",
    "choice_n",
    "grid_search",
    "loguniform",
    "qloguniform",
    "qrandint",
    "qrandn",
    "quniform",
    "randint",
    "randn",
    "sample_from",
    "uniform",
]


def uniform(lower: float, upper: float) -> Domain:
    """A float between the bounds."""
    return _between(tune.uniform, lower, upper)


def quniform(lower: float, upper: float, q: float) -> Domain:
    """`uniform`, rounded to a multiple of `q`."""
    return _between(tune.quniform, lower, upper, q)


def loguniform(lower: float, upper: float, base: float = 10) -> Domain:
    """A float whose logarithm is uniform. That is the same in every `base`."""
    return _between(tune.loguniform, lower, upper)


def qloguniform(lower: float, upper: float, q: float, base: float = 10) -> Domain:
    """`loguniform`, rounded to a multiple of `q`."""
    return _between(tune.qloguniform, lower, upper, q)


def randn(mean: float = 0.0, std: float = 1.0) -> Domain:
    """A float from a normal distribution."""
    return tune.randn(mean, _spread(std))


def qrandn(mean: float, std: float, q: float) -> Domain:
    """`randn`, rounded to a multiple of `q`."""
    return tune.qrandn(mean, _spread(std), q)


def randint(lower: int, upper: int) -> Domain:
    """An integer from `lower` up to, but not including, `upper`."""
    if lower == upper:
        raise ArgumentError(f"hp.randint leaves out its upper bound, so it must exceed {lower}.")
    return _between(tune.randint, lower, upper)


def qrandint(lower: int, upper: int, q: int = 1) -> Domain:
    """A multiple of `q` between the bounds. It can be `upper` unless `q` is 1."""
    return _between(tune.qrandint, lower, upper, q)


def choice(categories: Iterable[Any]) -> Domain:
    """One of the categories."""
    return tune.choice(_listed("choice", categories))


def choice_n(categories: Iterable[Any], min_items: int, max_items: int) -> Domain:
    """A list of `min_items` to `max_items` categories, none twice, in the order given."""
    items = _listed("choice_n", categories)
    fewest = arguments.count("min_items", min_items, least=0)
    if arguments.count("max_items", max_items, least=fewest) > len(items):
        raise ArgumentError(f"max_items is {max_items}, and there are {len(items)} categories.")
    return tune.sample_from(partial(_subset, items, fewest, max_items))


def sample_from(func: Callable[..., Any]) -> Domain:
    """What `func()` gives, or `func(config)`, which sees the trial's other values."""
    if not callable(func):
        raise ArgumentError(f"hp.sample_from takes a function, not {func!r}.")
    return tune.sample_from(func)


def grid_search(values: Iterable[Any]) -> dict[str, Any]:
    """Each of the values, with each value of any other grid, `n_sampling` times."""
    return tune.grid_search(_listed("grid_search", values))


def _between(make: Callable[..., Domain], lower: float, upper: float, *rest: float) -> Domain:
    call = f"hp.{make.__name__}{(lower, upper, *rest)}"
    try:
        if not lower <= upper:
            raise ValueError("The lower bound comes first.")
        if rest and not rest[0] > 0:
            raise ValueError("q must be positive.")
        return make(lower, upper, *rest)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{call} cannot be sampled. {error}") from None


def _spread(std: float) -> float:
    if not std > 0:
        raise ArgumentError(f"std must be positive, not {std!r}.")
    return std


def _listed(function: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable) or not (items := list(values)):
        raise ArgumentError(f"hp.{function} takes a list of at least one value, not {values!r}.")
    return items


def _subset(items: list[Any], fewest: int, most: int) -> list[Any]:
    size = np.random.randint(fewest, most + 1)
    return [items[place] for place in sorted(np.random.permutation(len(items))[:size])]

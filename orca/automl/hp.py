"""Distributions for a search space. They are Ray Tune's objects, so `tune.Tuner` takes them too."""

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
    """Samples a float uniformly between the bounds."""
    return _bounded(tune.uniform, lower, upper)


def quniform(lower: float, upper: float, q: float) -> Domain:
    """Samples like `uniform`, and rounds to a multiple of `q`."""
    return _bounded(tune.quniform, lower, upper, q)


def loguniform(lower: float, upper: float, base: float = 10) -> Domain:
    """Samples a float whose logarithm is uniform. `base` does not affect the distribution."""
    return _bounded(tune.loguniform, lower, upper)


def qloguniform(lower: float, upper: float, q: float, base: float = 10) -> Domain:
    """Samples like `loguniform`, and rounds to a multiple of `q`."""
    return _bounded(tune.qloguniform, lower, upper, q)


def randn(mean: float = 0.0, std: float = 1.0) -> Domain:
    """Samples a float from a normal distribution."""
    return tune.randn(mean, _check_std(std))


def qrandn(mean: float, std: float, q: float) -> Domain:
    """Samples like `randn`, and rounds to a multiple of `q`."""
    return tune.qrandn(mean, _check_std(std), q)


def randint(lower: int, upper: int) -> Domain:
    """Samples an integer from `lower` up to, but not including, `upper`."""
    if lower == upper:
        raise ArgumentError(
            f"hp.randint leaves out its upper bound, so this range is empty. Make upper greater "
            f"than {lower}."
        )
    return _bounded(tune.randint, lower, upper)


def qrandint(lower: int, upper: int, q: int = 1) -> Domain:
    """Samples a multiple of `q` between the bounds. It can be `upper` unless `q` is 1."""
    return _bounded(tune.qrandint, lower, upper, q)


def choice(categories: Iterable[Any]) -> Domain:
    """Samples one of the categories."""
    return tune.choice(_as_list("choice", categories))


def choice_n(categories: Iterable[Any], min_items: int, max_items: int) -> Domain:
    """Samples a list of `min_items` to `max_items` distinct categories, in the order given."""
    items = _as_list("choice_n", categories)
    min_items = arguments.count("min_items", min_items, least=0)
    if arguments.count("max_items", max_items, least=min_items) > len(items):
        raise ArgumentError(
            f"max_items is {max_items}, but there are {len(items)} categories. Lower max_items."
        )
    return tune.sample_from(partial(_sample_subset, items, min_items, max_items))


def sample_from(func: Callable[..., Any]) -> Domain:
    """Samples by calling `func()`, or `func(config)` to see the trial's other values."""
    if not callable(func):
        raise ArgumentError(f"hp.sample_from takes a function, not {func!r}.")
    return tune.sample_from(func)


def grid_search(values: Iterable[Any]) -> dict[str, Any]:
    """Tries every value, combined with every value of any other grid, `n_sampling` times."""
    return tune.grid_search(_as_list("grid_search", values))


def _bounded(make: Callable[..., Domain], lower: float, upper: float, *rest: float) -> Domain:
    call = f"hp.{make.__name__}{(lower, upper, *rest)}"
    try:
        if not lower <= upper:
            raise ValueError("The lower bound comes first, so swap the two bounds.")
        if rest and not rest[0] > 0:
            raise ValueError("q must be positive.")
        return make(lower, upper, *rest)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{call} cannot be sampled. {error}") from None


def _check_std(std: float) -> float:
    if not std > 0:
        raise ArgumentError(f"std must be positive, not {std!r}.")
    return std


def _as_list(function: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable) or not (items := list(values)):
        raise ArgumentError(f"hp.{function} takes a list of at least one value, not {values!r}.")
    return items


def _sample_subset(items: list[Any], min_items: int, max_items: int) -> list[Any]:
    size = np.random.randint(min_items, max_items + 1)
    return [items[index] for index in sorted(np.random.permutation(len(items))[:size])]

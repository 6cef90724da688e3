"""Sums a layer's values over the workers, and checks that all of them are in that layer."""

from collections.abc import Callable

import numpy as np

from learn.errors import OutOfStepError
from learn.pytorch.strategy import Strategy


def sum_in_layer(
    values: np.ndarray, number: int, strategy: Strategy, refusal: Callable[[], Exception]
) -> np.ndarray:
    """Returns the flat sum. It raises `refusal()` if a peer is not in the layer of that number."""
    flat = np.append(values, (number, number**2))
    try:
        strategy.all_reduce_array(flat)
    except OutOfStepError:
        raise refusal() from None
    if flat[-2] ** 2 != flat[-1] * strategy.worker_info.size:  # only equal numbers give equality
        raise refusal()
    return flat[:-2]

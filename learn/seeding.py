"""Seeds and saves the global random generators of Python and NumPy, for both frameworks."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


@contextmanager
def seeded_python(seed: int) -> Iterator[None]:
    """Seeds both generators for the block, and then restores them, since it may be the driver's."""
    previous = python_state()
    seed_python(seed)
    try:
        yield
    finally:
        set_python_state(previous)


def seed_python(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


def python_state() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def set_python_state(state: tuple[Any, Any]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])

"""Seeds the global generators of torch, NumPy and Python together."""

import itertools
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from learn.data.plan import derive_seed
from learn.seeding import seed_python, seeded_python

T = TypeVar("T")

_SPARE_GENERATOR = np.random.MT19937()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the generators within the block.

    It restores them afterwards, because it also runs in the user's own process on the driver.
    """
    with torch.random.fork_rng(devices=_gpus_in_use()), seeded_python(seed):
        _seed_torch(seed)
        yield


@contextmanager
def seeded_in_step(seed: int) -> Iterator[None]:
    """Does what `seeded` does in a quarter of the time, by swapping in another NumPy generator.

    It cannot be nested, and NumPy forgets any normal deviate that it had cached.
    """
    generators = [
        torch.default_generator,
        *(torch.cuda.default_generators[n] for n in _gpus_in_use()),
    ]
    states = [generator.get_state() for generator in generators]
    python_state, numpy_generator = random.getstate(), get_bit_generator()
    set_bit_generator(_SPARE_GENERATOR)
    try:
        reseed(seed)
        yield
    finally:
        set_bit_generator(numpy_generator)
        random.setstate(python_state)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def reseed(seed: int) -> None:
    """Seeds the generators without restoring them. Call it only within `seeded`."""
    _seed_torch(seed)
    seed_python(seed)


def _seed_torch(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if _gpus_in_use():
        torch.cuda.manual_seed(seed)


def _gpus_in_use() -> list[int]:
    """Returns a list of the one GPU that this process uses, or an empty list."""
    return [torch.cuda.current_device()] if torch.cuda.is_initialized() else []


def seeded_items(iterable: Iterable[T], seed: int, first: int = 0) -> Iterator[T]:
    """Yields the items of an iterable, with a seed of its own for each.

    The random numbers that the iterable draws then do not depend on the code that runs between its
    items. `first` is the number of the first item.
    """
    with seeded(seed):
        items = iter(iterable)
    for number in itertools.count(first):
        with seeded(derive_seed(seed, number)):
            taken = list(itertools.islice(items, 1))
        if not taken:
            return
        yield taken[0]

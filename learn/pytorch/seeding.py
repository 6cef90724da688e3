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
    """Puts the generators back afterwards, since this also runs on the user's driver."""
    with torch.random.fork_rng(devices=_gpus()), seeded_python(seed):
        _seed_torch(seed)
        yield


@contextmanager
def seeded_in_step(seed: int) -> Iterator[None]:
    """Does what `seeded` does in a quarter of the time, by lending NumPy another generator.

    It cannot be nested, and NumPy forgets a normal deviate that it had in store.
    """
    generators = [torch.default_generator, *(torch.cuda.default_generators[n] for n in _gpus())]
    states = [generator.get_state() for generator in generators]
    of_python, of_numpy = random.getstate(), get_bit_generator()
    set_bit_generator(_SPARE_GENERATOR)
    try:
        reseed(seed)
        yield
    finally:
        set_bit_generator(of_numpy)
        random.setstate(of_python)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def reseed(seed: int) -> None:
    """Within `seeded`."""
    _seed_torch(seed)
    seed_python(seed)


def _seed_torch(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if _gpus():
        torch.cuda.manual_seed(seed)


def _gpus() -> list[int]:
    """The one that this process is using, if any."""
    return [torch.cuda.current_device()] if torch.cuda.is_initialized() else []


def seeded_items(iterable: Iterable[T], seed: int, first: int = 0) -> Iterator[T]:
    """What the iterable draws depends on the seed alone, and not on what runs between its items."""
    with seeded(seed):
        items = iter(iterable)
    for number in itertools.count(first):
        with seeded(derive_seed(seed, number)):
            taken = list(itertools.islice(items, 1))
        if not taken:
            return
        yield taken[0]

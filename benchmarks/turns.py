"""Contenders take turns, so that a machine whose speed drifts slows them alike."""

import time
from collections.abc import Callable, Mapping

from benchmarks.figures import Figures


def alternate(turns: Mapping[str, Callable[[], Figures]], rounds: int) -> Figures:
    """Each round starts one contender further on, so that none is always the first."""
    figures, names = Figures(), list(turns)
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            began = time.perf_counter()
            figures.update(turns[name]())
            seconds = time.perf_counter() - began
            print(f"round {number + 1} of {rounds}: {name} took {seconds:.0f} s", flush=True)
    return figures

"""Adds up a pass's losses and timings, in forms that combine exactly across workers."""

from __future__ import annotations

import math
import numbers
import time
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from typing import Any, TypeVar

import torch

T = TypeVar("T")


@dataclass
class Mean:
    """A weighted mean or, for a summed loss, a plain sum."""

    total: float = 0.0
    weight: float = 0.0
    is_sum: bool = False

    def add(self, value: float, weight: float, is_sum: bool = False) -> None:
        if weight:
            self.total += value * weight
            self.weight += weight
            self.is_sum = is_sum

    def __add__(self, other: Mean) -> Mean:
        is_sum = self.is_sum or other.is_sum
        return Mean(self.total + other.total, self.weight + other.weight, is_sum)

    @property
    def value(self) -> float:
        if self.is_sum:
            return self.total
        return self.total / self.weight if self.weight else math.nan


@dataclass
class Meter:
    """Counts the rows, steps, time and named means of one pass on one worker.

    Snapshots store its fields by name.
    """

    rows: int = 0
    steps: int = 0
    means: dict[str, Mean] = field(default_factory=lambda: defaultdict(Mean))
    last: dict[str, Mean] = field(default_factory=dict)  # The values of the latest step.
    seconds: float = 0.0
    waited: float = 0.0  # The seconds spent waiting for batches.

    def count_step(self, rows: int) -> None:
        self.rows += rows
        self.steps += 1
        self.last = {}

    def add(self, name: str, value: Any, weight: float, is_sum: bool = False) -> None:
        """Adds a value to the mean of that name. Anything but a single number is ignored."""
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            value = value.item()
        if isinstance(value, numbers.Real):
            self.means[name].add(float(value), weight, is_sum)
            self.last.setdefault(name, Mean()).add(float(value), weight, is_sum)

    def timed(self, items: Iterable[T]) -> Generator[T, None, None]:
        """Yields the items, and counts the time spent waiting for them."""
        requested = time.perf_counter()
        start = requested - self.seconds
        try:
            for item in items:
                now = time.perf_counter()
                self.waited, self.seconds = self.waited + now - requested, now - start
                yield item
                requested = time.perf_counter()
        finally:
            self.seconds = time.perf_counter() - start

    def to_plain(self) -> dict[str, Any]:
        def plain(means: dict[str, Mean]) -> dict[str, Any]:
            return {name: astuple(mean) for name, mean in means.items()}

        return vars(self) | {"means": plain(self.means), "last": plain(self.last)}

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> Meter:
        meter = Meter(**plain)
        meter.means, meter.last = (
            {n: Mean(*m) for n, m in plain[k].items()} for k in ("means", "last")
        )
        return meter

    @staticmethod
    def merged(meters: list[Meter]) -> Meter:
        """Returns the meter of several workers that have run the same pass side by side."""

        def add_up(parts: list[dict[str, Mean]]) -> dict[str, Mean]:
            names = dict.fromkeys(name for part in parts for name in part)
            sums = {n: sum((part[n] for part in parts if n in part), Mean()) for n in names}
            return defaultdict(Mean, sums)

        return Meter(
            rows=sum(meter.rows for meter in meters),
            steps=max(meter.steps for meter in meters),
            means=add_up([meter.means for meter in meters]),
            last=add_up([meter.last for meter in meters]),
            seconds=max(meter.seconds for meter in meters),
            waited=max(meter.waited for meter in meters),
        )

    def train_stats(self) -> dict[str, Any]:
        stats: dict[str, Any] = {"batch_count": self.steps, "num_samples": self.rows}
        for name, mean in self.means.items():
            stats |= {name: mean.value, f"last_{name}": self.last.get(name, Mean()).value}
        return stats | {
            "seconds": self.seconds,
            "rows_per_second": self.rows / self.seconds,
            "data_wait_seconds": self.waited,
        }

    def validation_stats(self) -> dict[str, Any]:
        return {"num_samples": self.rows} | {name: m.value for name, m in self.means.items()}


@dataclass(frozen=True)
class Stats:
    """The result of an epoch or of `evaluate`, as one worker returns it to the driver."""

    overall: dict[str, Any]  # The statistics over all workers.
    own: dict[str, Any]  # This worker's own counts, losses and times.


class Timers:
    """Measures the mean time of named blocks of code, which `profile=True` reports."""

    def __init__(self) -> None:
        self._means: dict[str, Mean] = defaultdict(Mean)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._means[name].add(time.perf_counter() - start, 1)

    record = __call__

    def take(self) -> dict[str, float]:
        """Returns the means, and starts again from nothing."""
        means, self._means = self._means, defaultdict(Mean)
        return {f"mean_{name}_s": mean.value for name, mean in means.items()}

"""Where a loop stands in a data set, for a checkpoint to keep and a restart to go on from."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Mark:
    epoch: int = 0  # the first that is not finished
    step: int = 0  # the batches of it that the loop has had
    call: int | None = None  # which call of iter_epochs was open, from 0


@dataclass(eq=False)
class Pass:
    epoch: int
    step: int


class Position:
    """`counting` is shared by a loop's data sets: those that have a call of `epochs` open."""

    def __init__(self, name: str, start: Mark, counting: list[Position]) -> None:
        self.next_epoch = start.epoch
        self._name, self._start, self._counting = name, start, counting
        self._may_repeat = start.step > 0
        self._passes: list[Pass] = []  # those that are open, the outermost first
        self._calls = itertools.count()
        self._counted: Mark | None = None  # what `epochs` has last given
        self._counted_is_begun = False

    @property
    def mark(self) -> Mark:
        counted = self._counted
        if self._passes:
            outer = self._passes[0]
            if counted is None:
                return Mark(outer.epoch, outer.step)
            return Mark(counted.epoch, outer.step, counted.call)
        if counted is None:
            return Mark(self.next_epoch)
        return Mark(counted.epoch + self._counted_is_begun, 0, counted.call)

    def go_to(self, epoch: int) -> None:
        self.next_epoch, self._passes = epoch, []

    def epochs(self, start: int | None, stop: int | None) -> Iterator[int]:
        if self._counting:
            # Inner calls are not numbered, since a restart makes fewer of them.
            return _numbers(start or 0, stop)
        call, resumed = next(self._calls), self._start.call
        if start is None:
            start = self._start.epoch if call == resumed else 0
            if resumed is None and self._start.epoch and not call:
                warnings.warn(
                    f"The checkpoint was reported outside any loop of iter_epochs on "
                    f"{self._name!r}, after {self._start.epoch} epoch(s), so this one starts again "
                    "at epoch 0. Give start= to skip the epochs that are done.",
                    stacklevel=3,
                )
            if resumed is not None and call < resumed:
                warnings.warn(
                    f"The checkpoint is from call {resumed + 1} of iter_epochs on {self._name!r}, "
                    f"so this one, call {call + 1}, starts again at epoch 0. Keep the phase in "
                    "your checkpoint, and give start= to each call; start=epochs skips one.",
                    stacklevel=3,
                )
        return self._count(call, _numbers(start, stop))

    def _count(self, call: int, numbers: Iterator[int]) -> Iterator[int]:
        self._counting.append(self)
        try:
            for epoch in numbers:
                self._counted, self._counted_is_begun = Mark(epoch, 0, call), False
                self.go_to(epoch)
                yield epoch
                self.go_to(epoch + 1)
        finally:
            self._counted = None
            self._counting.remove(self)

    def begin(self, epoch: int, first_step: int) -> Pass:
        if self._may_repeat and epoch == self._start.epoch:
            self._may_repeat = False
            if not first_step:
                warnings.warn(
                    f"The checkpoint was reported {self._start.step} batch(es) into epoch {epoch} "
                    f"of {self._name!r}, which starts again: those rows are read twice, and their "
                    "reports repeat in history. Keep the step in your checkpoint, and give it to "
                    "first_step=.",
                    stacklevel=1,
                )
        self.next_epoch = epoch + 1
        self._counted_is_begun |= self._counted is not None and self._counted.epoch == epoch
        self._passes.append(begun := Pass(epoch, first_step))
        return begun

    def advance(self, current: Pass) -> None:
        current.step += 1
        if current not in self._passes:  # `go_to` took it for abandoned
            self._passes.insert(0, current)

    def end(self, current: Pass) -> None:
        self._passes = [other for other in self._passes if other is not current]


def _numbers(start: int, stop: int | None) -> Iterator[int]:
    return itertools.count(start) if stop is None else iter(range(start, stop))

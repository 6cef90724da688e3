"""Where a loop stands in a data set, for a checkpoint to keep and a restart to go on from."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from learn.errors import ArgumentError

# The settings, by name, that decide which rows are in each batch of an epoch.
Batching = Mapping[str, Any]


@dataclass(frozen=True)
class Mark:
    """A position, as a checkpoint stores it."""

    epoch: int = 0  # the first that is not finished
    step: int = 0  # the batches of it that the loop has had
    call: int | None = None  # which call of iter_epochs was open, from 0
    finished_calls: int = 0  # how many calls of iter_epochs had ended
    finished_passes: int = 0  # how many whole passes this epoch had before the open one
    batching: Batching | None = None  # that of the open pass


@dataclass(eq=False)
class Pass:
    epoch: int
    step: int
    batching: Batching


class Position:
    """`counting` is shared by a loop's data sets: those that have a call of `epochs` open."""

    def __init__(self, name: str, start: Mark, counting: list[Position]) -> None:
        self.next_epoch = start.epoch
        self._name, self._start, self._counting = name, start, counting
        self._has_moved = False
        # Whether the pass that was open in the checkpoint has yet to be read to its end.
        self._is_interrupted = start.step > 0
        self._passes: list[Pass] = []  # those that are open, the outermost first
        self._previous_epoch: int | None = None  # that of the last outermost pass
        self._calls = itertools.count()
        self._begun_calls = 0
        self._counted: Mark | None = None  # what `epochs` has last given
        self._counted_is_begun = False
        self._finished_passes = 0  # within the epoch that `epochs` has last given

    @property
    def mark(self) -> Mark:
        if not self._has_moved:
            return self._start
        counted = self._counted
        call, finished_calls = None, self._begun_calls
        if counted is not None:
            call, finished_calls = counted.call, counted.finished_calls
        if self._passes:
            outer = self._passes[0]
            if counted is None:
                return Mark(outer.epoch, outer.step, None, finished_calls, 0, outer.batching)
            passes = self._finished_passes
            return Mark(counted.epoch, outer.step, call, finished_calls, passes, outer.batching)
        epoch = self.next_epoch if counted is None else counted.epoch + self._counted_is_begun
        return self.interrupted(epoch) or Mark(epoch, 0, call, finished_calls)

    def interrupted(self, epoch: int) -> Mark | None:
        """Returns the checkpoint's mark if a pass that begins now at this epoch continues it."""
        if self._is_interrupted and self._may_continue() and epoch == self._start.epoch:
            # A loop that arrives from the epoch before has started over, and skips nothing.
            return None if self._previous_epoch == epoch - 1 else self._start
        return None

    def _may_continue(self) -> bool:
        """A pass inside another, or outside the checkpoint's `iter_epochs`, has another purpose."""
        return not self._passes and (self._start.call is None or self._counted is not None)

    def go_to(self, epoch: int) -> None:
        self.next_epoch, self._passes, self._has_moved = epoch, [], True

    def epochs(self, start: int | None, stop: int | None) -> Iterator[int]:
        if self._counting:
            # Inner calls are not numbered, since a restart makes fewer of them.
            return _numbers(start or 0, stop)
        call = next(self._calls)
        if start is None:
            if call < self._start.finished_calls:
                # The restart may repeat that call or leave it out, and the two look alike here.
                raise ArgumentError(
                    f"The checkpoint was reported after call {call + 1} of iter_epochs on "
                    f"{self._name!r} had ended, so starting this call at epoch 0 may repeat "
                    "epochs that are done. Keep the number of finished epochs in your checkpoint, "
                    "and pass it as iter_epochs(epochs, start=...). start=epochs skips the call, "
                    "and start=0 runs all of it."
                )
            start = self._start.epoch if call == self._start.call else 0
        return self._count(call, _numbers(start, stop))

    def _count(self, call: int, numbers: Iterator[int]) -> Iterator[int]:
        self._counting.append(self)
        self._begun_calls, self._previous_epoch = call + 1, None
        try:
            for epoch in numbers:
                self._counted, self._counted_is_begun = Mark(epoch, 0, call, call), False
                self._finished_passes = 0
                self.go_to(epoch)
                yield epoch
                self.go_to(epoch + 1)
        finally:
            self._counted = None
            self._counting.remove(self)

    def begin(self, epoch: int, first_step: int, batching: Batching) -> Pass:
        if self._may_continue():
            if epoch >= self._start.epoch and not self.interrupted(epoch):
                self._is_interrupted = False
            self._previous_epoch = epoch
        self.next_epoch, self._has_moved = epoch + 1, True
        self._counted_is_begun |= self._counted is not None and self._counted.epoch == epoch
        self._passes.append(begun := Pass(epoch, first_step, batching))
        return begun

    def advance(self, current: Pass) -> None:
        current.step += 1
        if current not in self._passes:  # `go_to` took it for abandoned
            self._passes.insert(0, current)

    def finish(self, current: Pass) -> None:
        """Records that the pass has given its last batch."""
        self.end(current)
        self._finished_passes += not self._passes
        if self.interrupted(current.epoch) and self._start.batching in (None, current.batching):
            self._is_interrupted = False

    def end(self, current: Pass) -> None:
        self._passes = [other for other in self._passes if other is not current]


def _numbers(start: int, stop: int | None) -> Iterator[int]:
    return itertools.count(start) if stop is None else iter(range(start, stop))

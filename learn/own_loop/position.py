"""Where a loop stands in a data set, for a checkpoint to keep and a restart to go on from."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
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
    finished_passes: int = 0  # how many passes this epoch had before the open one
    batching: Batching | None = None  # that of the open pass
    follows_set_epoch: bool = False  # whether the open pass does
    # Whether the loop held the last batch of the epoch before `epoch`. That pass is the open one.
    at_last_batch: bool = False
    # The most batches that the loop has read from one checkpoint to the next. It is 0 if the first
    # pass had no checkpoint, since that pass may have another purpose than training.
    interval: int | None = None
    # The epoch that `set_epoch` or `iter_epochs` last chose, if its pass was read to the end and no
    # pass is open.
    ended_epoch: int | None = None


@dataclass(eq=False)
class Pass:
    epoch: int
    step: int
    batching: Batching
    follows_set_epoch: bool
    continues: bool  # whether it reads what the checkpoint's open pass had left
    finished_passes: int
    is_inner: bool  # whether it began within a pass over any data set, such as for validation


class Position:
    """`peers` is shared by a loop's data sets, and each adds its own position to it.

    `is_saved` says whether this is the worker whose checkpoints are kept.
    """

    def __init__(self, name: str, start: Mark, peers: list[Position], *, is_saved: bool) -> None:
        self.next_epoch = start.epoch
        self._name, self._start, self._peers = name, start, peers
        peers.append(self)
        self._has_moved = False
        # The pass that was open in the checkpoint.
        self._open = replace(start, epoch=start.epoch - start.at_last_batch)
        # Whether that pass has yet to be read to its end.
        self._is_interrupted = start.step > 0 or start.at_last_batch
        # Whether no checkpoint has shown yet that the training loop is what continues that pass.
        self._is_in_doubt = self._is_interrupted and start.call is None and is_saved
        # Whether the loop has gone past that pass without a checkpoint, since none was due yet.
        self._owes_checkpoint = False
        self._follows_set_epoch = False  # whether the next pass does
        self._chosen: Pass | None = None  # the last pass whose epoch the loop chose
        self._ended_epoch = start.ended_epoch
        self._at_last_batch: Pass | None = None  # an outermost pass whose last batch the loop holds
        self._interval = start.interval
        self._outermost_passes = 0  # how many have begun
        self._unsaved_batches = 0  # read since the last checkpoint from within a pass
        self._passes: list[Pass] = []  # those that are open, the outermost first
        self._previous_epoch: int | None = None  # that of the last outermost pass
        self._calls = itertools.count()
        self._begun_calls = 0
        self._counted: Mark | None = None  # what `epochs` has last given
        self._counted_is_begun = False
        self._finished_passes = 0  # within the epoch that `epochs` has last given

    @property
    def has_chosen_epoch(self) -> bool:
        """Whether a pass has begun at an epoch that `set_epoch` or `iter_epochs` chose."""
        return self._chosen is not None

    def save(self) -> Mark:
        """Returns the mark for a checkpoint that is reported now."""
        if current := self._passes[0] if self._passes else self._at_last_batch:
            if self._awaits_set_epoch() or self._is_late():
                raise self._unclear_pass()
            if self._interval is None:
                self._interval = self._unsaved_batches if self._outermost_passes == 1 else 0
            elif self._interval:
                self._interval = max(self._interval, self._unsaved_batches)
            self._unsaved_batches, self._is_in_doubt = 0, False
        elif self._previous_epoch is not None and self._previous_epoch > self._open.epoch:
            self._is_in_doubt = False
        if not self._has_moved or self._awaits_set_epoch():
            return self._start
        counted = self._counted
        call, finished_calls = None, self._begun_calls
        if counted is not None:
            call, finished_calls = counted.call, counted.finished_calls
        epoch = self.next_epoch if counted is None else counted.epoch + self._counted_is_begun
        mark = Mark(epoch, 0, call, finished_calls, interval=self._interval)
        if current is None:
            mark = replace(mark, ended_epoch=self._ended_epoch)
            return self._start if self.interrupted(epoch) else mark
        # Within an epoch, `_check_rest_was_trained_on` notices a second pass after `set_epoch`.
        if counted is not None or not self._passes:
            mark = replace(mark, finished_passes=current.finished_passes)
        mark = replace(mark, follows_set_epoch=current.follows_set_epoch)
        if not self._passes:
            if current.follows_set_epoch:  # Passes within it have moved `next_epoch` on.
                return replace(mark, epoch=current.epoch + 1, at_last_batch=True)
            return replace(mark, at_last_batch=epoch == current.epoch + 1)
        epoch = (counted or current).epoch
        return replace(mark, epoch=epoch, step=current.step, batching=current.batching)

    def _awaits_set_epoch(self) -> bool:
        """Whether the rest of an epoch is kept for a pass after `set_epoch`, and none has begun."""
        is_kept = self._is_in_doubt and self._start.follows_set_epoch and self._start.step > 0
        return is_kept and self._previous_epoch is None and self._counted is None

    def _is_late(self) -> bool:
        """Whether this checkpoint is later than usual, as when another pass has taken batches."""
        is_owed = self._is_in_doubt and self._owes_checkpoint
        return is_owed and self._unsaved_batches > (self._start.interval or 0)

    def _unclear_pass(self) -> ArgumentError:
        return ArgumentError(
            f"The checkpoint was reported within epoch {self._open.epoch} of {self._name!r}, and "
            "the restarted loop has made a pass over that data set which may not be the one that "
            "was interrupted, such as for statistics or a look at one batch. Rows could be "
            "trained on twice. Train in iter_epochs, or call set_epoch(epoch) before each "
            "training pass and before no other. To go on from this checkpoint by reading its "
            "whole epoch again, pass first_step=0 to every pass."
        )

    def interrupted(self, epoch: int) -> Mark | None:
        """Returns the checkpoint's mark if a pass that begins now at this epoch continues it."""
        if self._is_interrupted and self._may_continue() and epoch == self._open.epoch:
            # A loop that arrives from the epoch before has started over, and skips nothing.
            return None if self._previous_epoch == epoch - 1 else self._open
        return None

    def check_has_not_ended(self, epoch: int) -> None:
        """Refuses a restart whose first choice is the epoch that ended before its checkpoint.

        An empty pass would not do, since the loop would repeat what follows the pass, such as a
        scheduler's step.
        """
        call = None if self._counted is None else self._counted.call
        if epoch != self._start.ended_epoch or call != self._start.call:
            return
        # A validation may choose the same epoch each time, after or within a training pass.
        is_first = not any(
            peer.has_chosen_epoch or peer._start.step or peer._start.at_last_batch
            for peer in self._peers
        )
        if is_first and self._is_chosen(epoch):
            raise ArgumentError(
                f"The checkpoint was reported after epoch {epoch} of {self._name!r} had ended, and "
                "the restarted loop begins with that epoch again, so its rows would be trained on "
                f"twice. Begin at epoch {epoch + 1}, or use iter_epochs without start=. If this "
                "pass has another purpose, such as statistics, leave out set_epoch before it or "
                "pass first_step=0."
            )

    def _is_chosen(self, epoch: int) -> bool:
        is_counted = self._counted is not None and self._counted.epoch == epoch
        return is_counted or self._follows_set_epoch

    def _may_continue(self) -> bool:
        """A pass inside another, or outside the checkpoint's `iter_epochs`, has another purpose."""
        if self._passes:
            return False
        if self._counted is not None:
            return not self._start.at_last_batch or self._counted.call == self._start.call
        # So has one without `set_epoch`, if the checkpoint's pass followed it.
        is_alike = self._follows_set_epoch or not self._open.follows_set_epoch
        return self._start.call is None and is_alike

    def set_epoch(self, epoch: int) -> None:
        self._go_to(epoch)
        self._follows_set_epoch = True

    def _go_to(self, epoch: int) -> None:
        self.next_epoch, self._passes, self._has_moved = epoch, [], True
        self._at_last_batch, self._follows_set_epoch = None, False

    def epochs(self, start: int | None, stop: int | None) -> Iterator[int]:
        if any(peer._counted is not None for peer in self._peers):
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
        self._begun_calls, self._previous_epoch = call + 1, None
        self._ended_epoch = self._start.ended_epoch if call == self._start.call else None
        try:
            for epoch in numbers:
                self._counted, self._counted_is_begun = Mark(epoch, 0, call, call), False
                self._finished_passes = 0
                self._go_to(epoch)
                yield epoch
                self._go_to(epoch + 1)
        finally:
            self._counted = self._ended_epoch = None

    def begin(self, epoch: int, first_step: int, batching: Batching, given: int | None) -> Pass:
        """`given` is the `first_step` that the loop itself has asked for."""
        continues = self.interrupted(epoch) is not None
        self._is_in_doubt &= given != 0
        if self._may_continue():
            if epoch >= self._open.epoch and not continues:
                self._is_in_doubt &= given is None
                self._check_rest_was_trained_on(epoch)
                self._is_interrupted = False
            self._previous_epoch = epoch
        earlier_passes = self._finished_passes
        if self._counted is None:
            before = self._chosen if self._follows_set_epoch else None
            earlier_passes = before.finished_passes + 1 if before and before.epoch == epoch else 0
        begun = Pass(
            epoch,
            first_step,
            batching,
            self._follows_set_epoch,
            continues,
            earlier_passes,
            is_inner=any(peer._passes or peer._at_last_batch for peer in self._peers),
        )
        if self._is_chosen(epoch):
            self._chosen, self._ended_epoch = begun, None
        self._follows_set_epoch = False
        self.next_epoch, self._has_moved = epoch + 1, True
        self._counted_is_begun |= self._counted is not None and self._counted.epoch == epoch
        self._outermost_passes += not self._passes
        self._passes.append(begun)
        return begun

    def _check_rest_was_trained_on(self, epoch: int) -> None:
        """Refuses to go past the interrupted pass if a checkpoint was due in it and none came."""
        may_pass = self._follows_set_epoch or self._counted is not None or self._start.at_last_batch
        if not self._is_in_doubt or (may_pass and epoch > self._open.epoch):
            return
        # The rest of the epoch was empty or was left out, and the loop now asks for all of it.
        comes_back = epoch == self._open.epoch and (
            self._start.at_last_batch or self._previous_epoch != epoch
        )
        was_due = self._unsaved_batches >= (self._start.interval or 0)
        if comes_back or (was_due and not self._owes_checkpoint):
            raise self._unclear_pass()
        self._owes_checkpoint = True

    def advance(self, current: Pass) -> None:
        current.step += 1
        self._unsaved_batches += 1
        if current not in self._passes:  # `_go_to` took it for abandoned
            self._passes.insert(0, current)

    def finish(self, current: Pass) -> None:
        """Records that the pass has given its last batch."""
        self._passes = [other for other in self._passes if other is not current]
        self._finished_passes += not self._passes
        if current is self._chosen:
            self._ended_epoch = current.epoch
        if not current.is_inner:
            self._at_last_batch = current
        if current.continues and self._start.batching in (None, current.batching):
            self._is_interrupted = False

    def end(self, current: Pass) -> None:
        self._passes = [other for other in self._passes if other is not current]
        if self._at_last_batch is current:
            self._at_last_batch = None


def _numbers(start: int, stop: int | None) -> Iterator[int]:
    return itertools.count(start) if stop is None else iter(range(start, stop))

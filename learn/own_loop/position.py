"""Tracks how far a user's loop has read a data set, so that a restart can continue from there.

orca does not control the loop. It sees only the calls that the loop makes: `iter_epochs`,
`set_epoch`, the reading of batches, and `report`. One iteration over the data set is a *pass*, and
not every pass is training: a loop may also validate, compute statistics or look at one batch.

After a restart, the batches that the checkpoint's pass had not read must go to the pass that
continues the training, and to no other. Where the calls leave that unclear, the tracker raises
rather than let rows be trained on twice. docs/reference/own-loop.md lists the cases.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from learn.errors import ArgumentError

# The settings, by name, that decide which rows are in each batch of an epoch.
BatchSettings = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class SavedPosition:
    """Where a loop stood in one data set when it reported a checkpoint."""

    epoch: int = 0  # the first epoch that was not finished
    step: int = 0  # how many batches of that epoch the loop had read
    call: int | None = None  # which call of `iter_epochs` was open, counted from 0
    finished_calls: int = 0  # how many calls of `iter_epochs` had ended
    finished_passes: int = 0  # how many passes this epoch had before the open one
    batching: BatchSettings | None = None  # the settings of the open pass
    follows_set_epoch: bool = False  # whether the open pass came after a call of `set_epoch`
    # Whether the loop held the last batch of the epoch before `epoch`. That pass counts as open.
    at_last_batch: bool = False
    # The most batches that the loop had read from one checkpoint to the next. It is 0 if the first
    # pass had no checkpoint, since that pass may have had another purpose than training.
    interval: int | None = None
    # The epoch that `set_epoch` or `iter_epochs` had last chosen, if its pass was read to the end
    # and no pass was open.
    ended_epoch: int | None = None


@dataclass(eq=False, kw_only=True)
class Pass:
    """One iteration over the data set."""

    epoch: int
    step: int
    batching: BatchSettings
    follows_set_epoch: bool
    is_continuation: bool  # whether it reads the batches that the checkpoint's pass had left
    earlier_passes: int  # how many passes its epoch had before it
    is_nested: bool  # whether it began within a pass over any data set, as a validation does


@dataclass(kw_only=True)
class _YieldedEpoch:
    """The epoch that an outermost `iter_epochs` has last yielded."""

    epoch: int
    call: int  # which call of `iter_epochs` this is, counted from 0
    has_begun: bool = False  # whether a pass over this epoch has begun
    finished_passes: int = 0


class PositionTracker:
    """Follows a loop's passes over one data set.

    Args:
        name: The data set's name.
        restored: The position in the checkpoint from which the loop was started.
        trackers: The trackers of all the loop's data sets. This one adds itself to the list.
        saves_checkpoints: Whether this is the worker whose checkpoints are kept.
    """

    def __init__(
        self,
        name: str,
        restored: SavedPosition,
        trackers: list[PositionTracker],
        *,
        saves_checkpoints: bool,
    ) -> None:
        self._name, self.restored, self._trackers = name, restored, trackers
        trackers.append(self)

        # Where the loop stands now.
        self.next_epoch = restored.epoch
        self._has_moved = False
        self._open_passes: list[Pass] = []  # the outermost first
        self._pass_at_last_batch: Pass | None = None  # not nested; the loop holds its last batch
        self._previous_epoch: int | None = None  # of the last pass that may have been training

        # What the loop has said about its epochs.
        self._after_set_epoch = False  # whether the next pass follows a call of `set_epoch`
        self._yielded: _YieldedEpoch | None = None
        self._call_numbers = itertools.count()
        self._started_calls = 0  # the calls of `iter_epochs` whose iteration has started
        self._last_chosen_pass: Pass | None = None  # the last pass whose epoch the loop chose
        self._ended_epoch = restored.ended_epoch

        # How often the loop reports checkpoints.
        self._interval = restored.interval
        self._outermost_passes = 0  # how many have begun
        self._unsaved_batches = 0  # read since the last checkpoint from within a pass

        # The pass that was open in the checkpoint, and what has become of it since the restart.
        self._interrupted = replace(restored, epoch=restored.epoch - restored.at_last_batch)
        # Whether that pass has yet to be read to its end.
        self._awaits_continuation = self.was_within_a_pass
        # Whether no checkpoint has shown yet that it is the training that continues that pass.
        self._is_unconfirmed = (
            self.was_within_a_pass and restored.call is None and saves_checkpoints
        )
        # Whether the loop has gone past that pass without a checkpoint, since none was due yet.
        self._owes_checkpoint = False

    @property
    def was_within_a_pass(self) -> bool:
        """Whether the loop's checkpoint was reported during a pass over this data set."""
        return self.restored.step > 0 or self.restored.at_last_batch

    @property
    def is_within_a_pass(self) -> bool:
        return bool(self._open_passes or self._pass_at_last_batch)

    @property
    def is_within_iter_epochs(self) -> bool:
        return self._yielded is not None

    @property
    def has_chosen_epoch(self) -> bool:
        """Whether a pass has begun at an epoch that `set_epoch` or `iter_epochs` chose."""
        return self._last_chosen_pass is not None

    # The loop chooses its epochs.

    def set_epoch(self, epoch: int) -> None:
        self._go_to(epoch)
        self._after_set_epoch = True

    def iter_epochs(self, start: int | None, stop: int | None) -> Iterator[int]:
        """Returns the epochs' numbers. The call that was open in the checkpoint resumes there."""
        if any(tracker.is_within_iter_epochs for tracker in self._trackers):
            # Nested calls are not numbered, since a restarted loop makes fewer of them.
            return _epoch_numbers(start or 0, stop)
        call = next(self._call_numbers)
        if start is None:
            if call < self.restored.finished_calls:
                # The restart may repeat that call or leave it out, and the two look alike here.
                raise ArgumentError(
                    f"The checkpoint was reported after call {call + 1} of iter_epochs on "
                    f"{self._name!r} had ended, so starting this call at epoch 0 may repeat "
                    "epochs that are done. Keep the number of finished epochs in your checkpoint, "
                    "and pass it as iter_epochs(epochs, start=...). start=epochs skips the call, "
                    "and start=0 runs all of it."
                )
            start = self.restored.epoch if call == self.restored.call else 0
        return self._yield_epochs(call, _epoch_numbers(start, stop))

    def _yield_epochs(self, call: int, epochs: Iterator[int]) -> Iterator[int]:
        self._started_calls, self._previous_epoch = call + 1, None
        self._ended_epoch = self.restored.ended_epoch if call == self.restored.call else None
        try:
            for epoch in epochs:
                self._yielded = _YieldedEpoch(epoch=epoch, call=call)
                self._go_to(epoch)
                yield epoch
                self._go_to(epoch + 1)
        finally:
            self._yielded = self._ended_epoch = None

    def _go_to(self, epoch: int) -> None:
        """Sets the next epoch, and takes any pass that is still open for abandoned."""
        self.next_epoch, self._open_passes, self._has_moved = epoch, [], True
        self._pass_at_last_batch, self._after_set_epoch = None, False

    def _is_chosen(self, epoch: int) -> bool:
        """Returns whether `iter_epochs` or `set_epoch` has chosen the epoch of the next pass."""
        is_yielded = self._yielded is not None and self._yielded.epoch == epoch
        return is_yielded or self._after_set_epoch

    # The loop reads a pass.

    def begin_pass(
        self, epoch: int, first_step: int, batching: BatchSettings, requested_step: int | None
    ) -> Pass:
        """Records a new pass. `requested_step` is the `first_step=` that the loop gave, if any."""
        is_continuation = self.position_to_continue(epoch) is not None
        self._is_unconfirmed &= requested_step != 0
        if self._may_be_continuation():
            if epoch >= self._interrupted.epoch and not is_continuation:
                self._is_unconfirmed &= requested_step is None
                self._check_rest_was_trained_on(epoch)
                self._awaits_continuation = False
            self._previous_epoch = epoch
        new_pass = Pass(
            epoch=epoch,
            step=first_step,
            batching=batching,
            follows_set_epoch=self._after_set_epoch,
            is_continuation=is_continuation,
            earlier_passes=self._count_earlier_passes(epoch),
            is_nested=any(tracker.is_within_a_pass for tracker in self._trackers),
        )
        if self._is_chosen(epoch):
            self._last_chosen_pass, self._ended_epoch = new_pass, None
        if self._yielded is not None and self._yielded.epoch == epoch:
            self._yielded.has_begun = True
        self._after_set_epoch = False
        self.next_epoch, self._has_moved = epoch + 1, True
        self._outermost_passes += not self._open_passes
        self._open_passes.append(new_pass)
        return new_pass

    def _count_earlier_passes(self, epoch: int) -> int:
        if self._yielded is not None:
            return self._yielded.finished_passes
        last = self._last_chosen_pass if self._after_set_epoch else None
        return last.earlier_passes + 1 if last and last.epoch == epoch else 0

    def record_batch(self, current: Pass) -> None:
        """Records that the pass has given the loop a batch."""
        current.step += 1
        self._unsaved_batches += 1
        if current not in self._open_passes:  # `_go_to` was wrong to take it for abandoned.
            self._open_passes.insert(0, current)

    def finish_pass(self, current: Pass) -> None:
        """Records that the pass has given its last batch, which the loop may still be using."""
        self._open_passes = [other for other in self._open_passes if other is not current]
        if self._yielded is not None and not self._open_passes:
            self._yielded.finished_passes += 1
        if current is self._last_chosen_pass:
            self._ended_epoch = current.epoch
        if not current.is_nested:
            self._pass_at_last_batch = current
        if current.is_continuation and self.restored.batching in (None, current.batching):
            self._awaits_continuation = False

    def close_pass(self, current: Pass) -> None:
        """Records that the loop has left the pass, at its end or before."""
        self._open_passes = [other for other in self._open_passes if other is not current]
        if self._pass_at_last_batch is current:
            self._pass_at_last_batch = None

    # The loop reports a checkpoint.

    def save(self) -> SavedPosition:
        """Returns the position for a checkpoint that is reported now."""
        current = self._open_passes[0] if self._open_passes else self._pass_at_last_batch
        if current is not None:
            if self._awaits_set_epoch() or self._checkpoint_is_late():
                raise self._unclear_pass_error()
            self._update_interval()
            self._is_unconfirmed = False
        elif self._previous_epoch is not None and self._previous_epoch > self._interrupted.epoch:
            self._is_unconfirmed = False
        if not self._has_moved or self._awaits_set_epoch():
            return self.restored
        return self._position_between_passes() if current is None else self._position_in(current)

    def _update_interval(self) -> None:
        if self._interval is None:
            self._interval = self._unsaved_batches if self._outermost_passes == 1 else 0
        elif self._interval:
            self._interval = max(self._interval, self._unsaved_batches)
        self._unsaved_batches = 0

    def _start_of_next_epoch(self) -> SavedPosition:
        position, yielded = SavedPosition(interval=self._interval), self._yielded
        if yielded is None:
            return replace(position, epoch=self.next_epoch, finished_calls=self._started_calls)
        epoch = yielded.epoch + yielded.has_begun
        return replace(position, epoch=epoch, call=yielded.call, finished_calls=yielded.call)

    def _position_between_passes(self) -> SavedPosition:
        position = self._start_of_next_epoch()
        if self.position_to_continue(position.epoch):
            return self.restored
        return replace(position, ended_epoch=self._ended_epoch)

    def _position_in(self, current: Pass) -> SavedPosition:
        position = replace(self._start_of_next_epoch(), follows_set_epoch=current.follows_set_epoch)
        is_at_last_batch = not self._open_passes
        # Otherwise `_check_rest_was_trained_on` notices a second pass after `set_epoch`.
        if self._yielded is not None or is_at_last_batch:
            position = replace(position, finished_passes=current.earlier_passes)
        if not is_at_last_batch:
            epoch = (self._yielded or current).epoch
            return replace(position, epoch=epoch, step=current.step, batching=current.batching)
        if current.follows_set_epoch:  # Passes within it may have moved `next_epoch` on.
            return replace(position, epoch=current.epoch + 1, at_last_batch=True)
        return replace(position, at_last_batch=position.epoch == current.epoch + 1)

    # After a restart, which pass continues the interrupted one?

    def position_to_continue(self, epoch: int) -> SavedPosition | None:
        """Returns the interrupted pass's position if a new pass at this epoch would continue it."""
        if not (self._awaits_continuation and self._may_be_continuation()):
            return None
        # A loop that arrives from the epoch before has started over, and skips nothing.
        has_started_over = self._previous_epoch == epoch - 1
        is_same_epoch = epoch == self._interrupted.epoch
        return self._interrupted if is_same_epoch and not has_started_over else None

    def _may_be_continuation(self) -> bool:
        """Returns whether a new pass begins in the same way as the interrupted one did.

        A pass has another purpose if it is inside another, if it is outside the checkpoint's
        `iter_epochs`, or if it lacks the `set_epoch` that the interrupted pass followed.
        """
        if self._open_passes:
            return False
        if self._yielded is not None:
            return not self.restored.at_last_batch or self._yielded.call == self.restored.call
        lacks_set_epoch = self.restored.follows_set_epoch and not self._after_set_epoch
        return self.restored.call is None and not lacks_set_epoch

    def check_epoch_has_not_ended(self, epoch: int) -> None:
        """Raises if a restarted loop first chooses the epoch that ended before its checkpoint.

        Giving it an empty pass would not do, since the loop would repeat what follows the pass,
        such as a scheduler's step.
        """
        call = None if self._yielded is None else self._yielded.call
        if epoch != self.restored.ended_epoch or call != self.restored.call:
            return
        # A validation may choose the same epoch each time, after or within a training pass.
        may_be_validation = any(t.has_chosen_epoch or t.was_within_a_pass for t in self._trackers)
        if self._is_chosen(epoch) and not may_be_validation:
            raise ArgumentError(
                f"The checkpoint was reported after epoch {epoch} of {self._name!r} had ended, and "
                "the restarted loop begins with that epoch again, so its rows would be trained on "
                f"twice. Begin at epoch {epoch + 1}, or use iter_epochs without start=. If this "
                "pass has another purpose, such as statistics, leave out set_epoch before it or "
                "pass first_step=0."
            )

    def _check_rest_was_trained_on(self, epoch: int) -> None:
        """Raises if the loop goes past the interrupted pass without a checkpoint that was due."""
        restored, interrupted_epoch = self.restored, self._interrupted.epoch
        may_move_on = self._after_set_epoch or self._yielded is not None or restored.at_last_batch
        if not self._is_unconfirmed or (may_move_on and epoch > interrupted_epoch):
            return
        # The rest of the epoch was empty or was left out, and the loop now asks for all of it.
        comes_back = epoch == interrupted_epoch and (
            restored.at_last_batch or self._previous_epoch != epoch
        )
        was_due = self._unsaved_batches >= (restored.interval or 0)
        if comes_back or (was_due and not self._owes_checkpoint):
            raise self._unclear_pass_error()
        self._owes_checkpoint = True

    def _awaits_set_epoch(self) -> bool:
        """Returns whether the epoch's rest is kept for a pass after `set_epoch`, and none began."""
        restored = self.restored
        is_kept = self._is_unconfirmed and restored.follows_set_epoch and restored.step > 0
        return is_kept and self._previous_epoch is None and self._yielded is None

    def _checkpoint_is_late(self) -> bool:
        """Returns whether this checkpoint is later than usual, as if another pass took batches."""
        is_owed = self._is_unconfirmed and self._owes_checkpoint
        return is_owed and self._unsaved_batches > (self.restored.interval or 0)

    def _unclear_pass_error(self) -> ArgumentError:
        return ArgumentError(
            f"The checkpoint was reported within epoch {self._interrupted.epoch} of "
            f"{self._name!r}, and the restarted loop has since made a pass over that data set. "
            "That pass may not be the one that was interrupted, for example if it only computed "
            "statistics or looked at one batch, so rows could be trained on twice. Train in "
            "iter_epochs, or call set_epoch(epoch) before each training pass and before no "
            "other. To go on from this checkpoint by reading its whole epoch again, pass "
            "first_step=0 to every pass."
        )


def _epoch_numbers(start: int, stop: int | None) -> Iterator[int]:
    return itertools.count(start) if stop is None else iter(range(start, stop))

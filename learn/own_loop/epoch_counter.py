"""Notices a restarted loop that counts its own epochs and trains the checkpoint's epoch again.

A loop that never calls `set_epoch` or `iter_epochs` does not say which epoch it believes it is in.
The only evidence is the number that it keeps in its checkpoints under the key "epoch".
"""

from numbers import Integral

from learn.errors import ArgumentError
from learn.own_loop.contents import Contents

_KEY = "epoch"


class EpochCounter:
    """Follows that number from the checkpoint of a restart until it first changes."""

    def __init__(self, start: Contents) -> None:
        self._start = start
        self._finished = max(start.epochs.values(), default=0)
        # A checkpoint from within a pass rightly has the same number as the next one.
        self._is_watching = self._finished > 0 and not any(start.steps.values())

    def check(self, reported: Contents) -> None:
        """Refuses a checkpoint from a later epoch that still has the number of the restart's."""
        start, finished = self._start, self._finished
        self._is_watching &= (
            _KEY in start.values and reported.values.get(_KEY) == start.values[_KEY]
        )
        # A loop that keeps its best state reports the same values again and again.
        if not self._is_watching or reported.values == start.values:
            return
        number = start.values[_KEY].open(_KEY)
        # The loop may count from 0 or from 1. Any other number does not count passes.
        if not isinstance(number, Integral) or int(number) not in (finished - 1, finished):
            return
        # A validation set may be one pass behind, so only the data sets that are furthest count.
        names = [name for name, epoch in start.epochs.items() if epoch == finished]
        position = min((mark.epoch, mark.step) for mark in map(reported.mark, names))
        if position > (finished, 0) and position[0] > int(number):
            raise ArgumentError(
                f"The loop was restarted from a checkpoint with 'epoch': {number}, which was "
                "reported when that epoch had no batch left. It has since read from the next "
                "epoch and reports the same number, so an epoch is being trained on twice. Begin "
                f"at epoch {int(number) + 1} after such a checkpoint, or train in iter_epochs. If "
                "the loop has not repeated an epoch, call set_epoch with a new number before each "
                "training pass."
            )

"""Notices a restarted loop that counts its own epochs and trains the checkpoint's epoch again.

A loop that never calls `set_epoch` or `iter_epochs` does not say which epoch it believes it is in.
The only evidence is the number that it keeps in its checkpoints under the key "epoch".
"""

from numbers import Integral

from learn.errors import ArgumentError
from learn.own_loop.checkpoint import CheckpointData

_KEY = "epoch"


class RepeatedEpochCheck:
    """Follows that number from the checkpoint of a restart until it first changes."""

    def __init__(self, restored: CheckpointData) -> None:
        self._restored = restored
        positions = restored.positions.values()
        self._finished_epochs = max((position.epoch for position in positions), default=0)
        # A checkpoint from within a pass rightly has the same number as the next one.
        is_within_a_pass = any(position.step for position in positions)
        self._is_watching = self._finished_epochs > 0 and not is_within_a_pass

    def check(self, reported: CheckpointData) -> None:
        """Raises for a checkpoint from a later epoch that still has the restored number."""
        restored, finished = self._restored, self._finished_epochs
        if _KEY not in restored.values or reported.values.get(_KEY) != restored.values[_KEY]:
            self._is_watching = False
        # A loop that keeps its best state reports the same values again and again.
        if not self._is_watching or reported.values == restored.values:
            return
        number = restored.values[_KEY].decode(_KEY)
        # The loop may count from 0 or from 1. Any other number does not count passes.
        if not isinstance(number, Integral) or int(number) not in (finished - 1, finished):
            return
        # A validation set may be one pass behind, so only the data sets that are furthest count.
        names = [
            name for name, position in restored.positions.items() if position.epoch == finished
        ]
        epoch, step = min((now.epoch, now.step) for now in map(reported.position, names))
        if (epoch, step) > (finished, 0) and epoch > int(number):
            raise ArgumentError(
                f"The loop was restarted from a checkpoint with 'epoch': {number}, which was "
                "reported when that epoch had no batch left. It has since read from the next "
                "epoch and reports the same number, so an epoch is being trained on twice. Begin "
                f"at epoch {int(number) + 1} after such a checkpoint, or train in iter_epochs. If "
                "the loop has not repeated an epoch, call set_epoch with a new number before each "
                "training pass."
            )

"""The recovery section's callbacks, kept apart so that a restarted worker does not import Spark."""

import os
import time
from pathlib import Path

import numpy as np

from benchmarks.workloads import WORKERS
from learn.state.snapshotter import Snapshotter
from orca.learn.pytorch.callbacks import Callback


class Beat(Callback):
    """Shows each rank's process and step in a shared file, and stops when that says so."""

    def __init__(self, path: Path) -> None:
        self.path = str(path)

    def before_run(self, runner) -> None:
        self.board = np.memmap(self.path, np.int64, "r+", shape=(WORKERS + 1, 2))

    def after_train_iter(self, runner) -> None:
        self.board[runner.rank] = os.getpid(), runner.global_step
        runner.stop = bool(self.board[-1, 0])


class Cost(Callback):
    """Adds the seconds spent on snapshots so far to each epoch's statistics."""

    def before_run(self, runner) -> None:
        spent = []
        self.total = lambda: sum(spent)

        def timed(method):
            def call(*args, **kwargs):
                began = time.perf_counter()
                result = method(*args, **kwargs)
                spent.append(time.perf_counter() - began)
                return result

            return call

        Snapshotter.is_due, Snapshotter.publish = (
            timed(Snapshotter.is_due),
            timed(Snapshotter.publish),
        )

    def after_train_epoch(self, runner) -> None:
        runner.epoch_stats["snapshot_seconds"] = self.total()

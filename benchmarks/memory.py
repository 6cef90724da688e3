"""How far the private memory of the driver and of the workers rises during a fit."""

import threading

import psutil
import torch

from orca.learn.pytorch.callbacks import Callback


class Gauge:
    """Measures the rise of this process's private memory in MB. The object store does not count."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._first = self._most = self._private()
        self._ended = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def rise(self) -> float:
        return max(self._most, self._private()) - self._first

    def end(self) -> None:
        self._ended.set()

    def _private(self) -> float:
        memory = self._process.memory_info()
        return (memory.rss - memory.shared) / 1e6

    def _watch(self) -> None:
        while not self._ended.wait(0.05):
            self._most = max(self._most, self._private())


class WorkersMemory(Callback):
    """Adds the largest rise on any worker to each epoch's statistics, as "memory"."""

    def before_run(self, runner) -> None:
        self.gauge = Gauge()

    def after_train_epoch(self, runner) -> None:
        rise = torch.tensor(self.gauge.rise())
        torch.distributed.all_reduce(rise, torch.distributed.ReduceOp.MAX)
        runner.epoch_stats["memory"] = rise.item()

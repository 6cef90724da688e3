"""Scripted faults that record that they fired, and a check that they leave nothing behind."""

import os
import signal
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.waiting import eventually


@dataclass
class Fault:
    """Kills its caller on the calls listed in `times`, counted from 1 over all processes."""

    record: Path
    times: tuple = (1,)
    ending: object = signal.SIGKILL  # a signal, or a function

    def __call__(self):
        with self.record.open("a") as record:
            print(os.getpid(), file=record)
        if self.count in self.times:
            self.ending() if callable(self.ending) else os.kill(os.getpid(), self.ending)

    def _callers(self):
        return list(map(int, self.record.read_text().split())) if self.record.exists() else []

    @property
    def count(self):
        return len(self._callers())

    @property
    def victims(self):
        return [pid for time, pid in enumerate(self._callers(), 1) if time in self.times]

    def assert_fired(self):
        assert len(self.victims) == len(self.times)
        assert eventually(lambda: not any(map(psutil.pid_exists, self.victims)))


def workers():
    """Returns the ids of this process's descendants that host a worker."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        try:
            found |= {process.pid} if process.cmdline()[0].startswith("ray::WorkerActor") else set()
        except (psutil.Error, IndexError):
            continue
    return found


@contextmanager
def leaving_nothing(estimator):
    before = set(os.listdir("/dev/shm"))
    with estimator:
        yield
        assert workers()
    assert eventually(lambda: not workers()), workers()
    assert set(os.listdir("/dev/shm")) <= before

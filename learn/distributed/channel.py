"""A runner's only link outward, and what it sends through it."""

import time
from dataclasses import dataclass, field
from typing import Any, Protocol

_PROGRESS_SECONDS = 0.25


class Channel(Protocol):
    def fetch(self, ref: Any) -> Any:
        """The Arrow table that a block's reference stands for."""

    def send(self, message: Any) -> None:
        """Sends a Progress, a File, a Notice or a Snapshot to the driver, without waiting."""

    def stop_requested(self) -> bool:
        """Whether the driver wants the call to end early."""


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Also the sign of life that the driver's timeout waits for."""

    epoch: int | None = None  # from 1, while training
    epochs: int | None = None  # the number of the call's last
    step: int = 0
    steps: int | None = None
    rows: int | None = None  # of this pass so far, if every worker has had as many as this one
    loss: float | None = None
    sent: float = field(default_factory=time.monotonic, compare=False)  # on the worker's clock


@dataclass(frozen=True)
class File:
    """The driver writes all files, so a local path is one on the driver's machine."""

    path: str
    content: bytes
    append: bool = False  # for a log that grows
    companions: tuple["File", ...] = ()  # the rest of one model, written with it or not at all


@dataclass(frozen=True)
class Notice:
    """From a callback's copy in a worker to the original on the driver."""

    key: str
    content: Any


class ProgressThrottle:
    """Keeps progress reports off most steps."""

    def __init__(self) -> None:
        self._next = 0.0

    def is_due(self) -> bool:
        if (now := time.monotonic()) < self._next:
            return False
        self._next = now + _PROGRESS_SECONDS
        return True


class LocalChannel:
    """For a runner with no driver behind it. A block's reference is the table itself."""

    def fetch(self, ref: Any) -> Any:
        return ref

    def send(self, message: Any) -> None:
        pass

    def stop_requested(self) -> bool:
        return False

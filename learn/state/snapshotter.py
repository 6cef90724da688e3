"""The workers' side of surviving a loss: when to take a snapshot, and how to go on from one."""

from __future__ import annotations

import itertools
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from learn.data.batches import BatchSource, Share
from learn.distributed.channel import Channel, Progress, ProgressThrottle
from learn.distributed.worker_info import WorkerInfo
from learn.finite import FiniteCheck
from learn.state.callback_state import Hook
from learn.state.snapshot import EncodedWorkerState, FitPosition, Snapshot

T = TypeVar("T")

# EncodedWorkerState with this prefix repeat, on rank 0, what the snapshot's state holds.
UNSHARED = "unshared "

_MOST_SECONDS = 30.0
_WORK_PER_COST = 100
_LOOK_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class ResumePoint:
    """What an earlier attempt at this call of fit has done.

    The runner is always built as the call found it. The hooks that began the call and the epoch
    then run again on the state that they first saw, since they may open files and add parameters.
    """

    start: Snapshot | None = None  # of the current epoch, unless that is the call's first
    midway: Snapshot | None = None
    restarts: Mapping[int, int] = field(default_factory=dict)  # by the call's epochs, from 0
    snapshot_seconds: float = 5.0  # the least between two in an epoch
    metadata: Mapping[str, Any] = field(default_factory=dict)  # for the files that workers save

    @property
    def latest(self) -> Snapshot | None:
        return self.midway or self.start


class Snapshotter:
    """Takes the snapshots of one fit, and sends none whose weights are not finite.

    All ranks must call `is_due`, `record`, `publish` and `conclude` together.
    """

    def __init__(
        self,
        resume_point: ResumePoint,
        worker_info: WorkerInfo,
        channel: Channel,
        gather: Callable[[Any], list[Any]],
        snapshot: Callable[[], Snapshot],
        begun: FitPosition,
        finite: FiniteCheck,
        check_restorable: Callable[[], None],
    ) -> None:
        """`check_restorable` raises if training has made a change that no snapshot can hold."""
        self._check_restorable = check_restorable
        self.resume_point, self._worker_info, self._channel = resume_point, worker_info, channel
        self._gather, self._snapshot, self._finite = gather, snapshot, finite
        latest, self._midway = resume_point.latest, resume_point.midway
        self.position = latest.position if latest and latest.position else begun
        self._taken = self._looked = time.monotonic()
        self._cost, self._stride, self._countdown = 0.0, 1, 1

    def is_due(self) -> bool:
        """Asked after each step. Workers compare clocks only about once a second."""
        self._countdown -= 1
        if self._countdown:
            return False
        now, least = time.monotonic(), self.resume_point.snapshot_seconds
        interval = max(least, min(_MOST_SECONDS, _WORK_PER_COST * self._cost)) if least else 0
        steps = self._stride * min(_LOOK_SECONDS, interval) / max(now - self._looked, 1e-9)
        own = now - self._taken >= interval, max(1, min(2 * self._stride, int(steps)))
        is_due, self._stride = self._gather(own)[0]
        self._looked, self._countdown = now, self._stride
        return is_due

    @property
    def restarts(self) -> int:
        """In the current epoch."""
        return self.resume_point.restarts.get(len(self.position.results), 0)

    def record(self, stats: bytes) -> None:
        """This worker's statistics of an epoch that has ended."""
        results = (*self.position.results, tuple(self._gather(stats)))
        self.position = replace(self.position, results=results)

    def publish(
        self,
        notes: Callable[[], EncodedWorkerState],
        *,
        stop: bool,
        step: int = 0,
        fits_any_size: bool = True,
    ) -> None:
        began = time.monotonic()
        self._check()
        own = notes()
        digests = {key: (len(content), zlib.crc32(content)) for key, content in own.items()}
        stops, all_digests = zip(*self._gather((stop, digests)), strict=True)
        first = all_digests[0]
        apart = {key: own.get(key) for key in digests | first if digests.get(key) != first.get(key)}
        # Most notes are alike everywhere, and may be as large as the model.
        others = self._gather(apart)[1:]
        self.position = replace(
            self.position,
            step=step,
            stopped=any(stops),
            finished=False,
            fits_any_size=fits_any_size,
            notes=({k: v for k, v in own.items() if not k.startswith(UNSHARED)}, *others),
        )
        self._send(self.position)
        self._finite.record_snapshot()
        self._taken = time.monotonic()
        self._cost = self._taken - began

    def conclude(self, *, interrupted: bool) -> None:
        """After the hooks that end the call, which may restore the best weights."""
        self._check()
        is_done = self.position.results and not interrupted
        self._send(replace(self.position, step=0, finished=True) if is_done else None)

    def _check(self) -> None:
        self._check_restorable()
        self._finite.raise_if_any_failed()

    def _send(self, position: FitPosition | None) -> None:
        if self._worker_info.rank == 0:
            self._channel.send(replace(self._snapshot(), position=position))

    def take_midway(self) -> Snapshot | None:
        """Where the first epoch of this attempt is to go on from."""
        midway, self._midway = self._midway, None
        if midway is None or self.position.fits_any_size or self.has_same_size(midway):
            return midway
        warnings.warn(
            f"Epoch {midway.epoch + 1} starts again, since the number of workers has changed and "
            "each reads batches of its own from the data creator.",
            stacklevel=1,
        )
        return None

    def has_same_size(self, snapshot: Snapshot) -> bool:
        return position_of(snapshot).workers == self._worker_info.size

    def own_notes(self, snapshot: Snapshot) -> EncodedWorkerState:
        """This worker's, or rank 0's if the workers are others."""
        return position_of(snapshot).notes_of(
            self._worker_info.rank if self.has_same_size(snapshot) else 0
        )

    def fresh_hooks(self, snapshot: Snapshot) -> tuple[Hook, ...]:
        """Those that have just run, if what they set for the earlier workers may not suit these."""
        if self.has_same_size(snapshot):
            return ()
        return ("call", "epoch") if position_of(snapshot).step else ("call",)

    def inherited_notes(self, snapshot: Snapshot) -> list[EncodedWorkerState]:
        """Those of the earlier workers whose tallies this one carries on. Each has one heir."""
        mark = position_of(snapshot)
        return [
            mark.notes_of(r)
            for r in range(self._worker_info.rank, mark.workers, self._worker_info.size)
        ]

    def skip(
        self, source: BatchSource[T], epoch: int, steps: int
    ) -> tuple[Share[T] | None, Iterator[Share[T]]]:
        """The share of the last step that is done, and those that follow it.

        Reading that one again makes the source draw what it draws when it starts, before the
        generators are put back.
        """
        first = steps - 1 if source.can_seek else 0
        shares = source.epoch(epoch, first)
        return self.drain(itertools.islice(shares, steps - first)), shares

    def drain(self, shares: Iterator[Share[T]]) -> Share[T] | None:
        share, pace = None, ProgressThrottle()
        for share in shares:  # noqa: B007
            if pace.is_due():
                self._channel.send(Progress())
        return share


def position_of(snapshot: Snapshot) -> FitPosition:
    assert snapshot.position is not None
    return snapshot.position

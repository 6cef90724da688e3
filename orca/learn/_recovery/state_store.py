"""Holds the snapshots from which one call of fit can continue."""

from __future__ import annotations

import warnings
from collections import Counter
from dataclasses import replace

from learn.marker import Attempt
from learn.snapshot import Snapshot
from orca.learn._recovery.checkpoint_file import ResumePoint
from orca.learn._recovery.checkpoint_folder import CheckpointFolder

SNAPSHOT_SECONDS = 5.0


class StateStore:
    """How far one call of fit has got, over all its attempts."""

    def __init__(self, trail: ResumePoint, checkpoints: CheckpointFolder | None) -> None:
        self._trail, self._checkpoints = trail, checkpoints
        self._restarts = Counter[int]()
        # The estimator's state, if the call were to end now. None: as it was.
        self.latest: Snapshot | None = trail.midway or self._start

    @property
    def _start(self) -> Snapshot | None:
        return self._trail.start if self._trail.start.bookmark else None

    @property
    def results(self) -> tuple[tuple[bytes, ...], ...]:
        """The statistics of the epochs that are finished."""
        mark = self._trail.start.bookmark
        return mark.results if mark else ()

    def count_restart(self) -> None:
        self._restarts[len(self.results)] += 1

    def attempt(self, order: str) -> Attempt:
        """`order` stands for the rows as they are now, and how they are batched."""
        trail = self._trail
        if trail.order is None:
            self._keep(replace(trail, order=order))
        elif trail.order != order:
            outcome = f"Epoch {trail.start.epoch + 1} starts again."
            if trail.start.bookmark and trail.start.bookmark.finished:
                outcome = "That call had finished. For a new one, leave out resume=True."
            warnings.warn(
                "The data has another fingerprint than before: its rows, their order, the batch "
                f"size or the seed differ. {outcome}",
                stacklevel=1,
            )
            self._trail = ResumePoint(order=order, start=trail.start)
        self.latest = self._trail.midway or self._start
        return Attempt(
            start=self._start,
            midway=self._trail.midway,
            restarts=dict(self._restarts),
            snapshot_seconds=SNAPSHOT_SECONDS,
        )

    def receive(self, snapshot: Snapshot) -> None:
        self.latest = snapshot
        if snapshot.bookmark is not None and snapshot.bookmark.step:
            self._keep(replace(self._trail, midway=snapshot))
        elif snapshot.bookmark is not None:
            self._keep(ResumePoint(order=self._trail.order, start=snapshot))

    def finish(self) -> None:
        if (start := self._start) and start.bookmark and not start.bookmark.finished:
            ended = replace(start, bookmark=replace(start.bookmark, finished=True))
            self._keep(replace(self._trail, start=ended))

    def _keep(self, trail: ResumePoint) -> None:
        self._trail = trail
        if self._checkpoints is not None:
            self._checkpoints.write_soon(trail)

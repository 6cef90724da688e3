"""Holds the snapshots from which one call of fit can continue."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from learn.state.resume_point import ResumePoint
from learn.state.snapshot import Snapshot
from orca.learn._recovery.checkpoint_file import SavedRun

SNAPSHOT_SECONDS = 5.0


class StateStore:
    """Tracks how far one call of fit has got, over all its attempts."""

    def __init__(self) -> None:
        self._point: SavedRun | None = None
        self._metadata: Mapping[str, Any] = {}
        self._save: Callable[[SavedRun], None] = lambda point: None
        self._restarts = Counter[int]()
        # The estimator's state if the call were to end now. None means that it is unchanged.
        self.latest: Snapshot | None = None

    @property
    def has_begun(self) -> bool:
        return self._point is not None

    def begin(
        self, point: SavedRun, save: Callable[[SavedRun], None], metadata: Mapping[str, Any]
    ) -> None:
        """Sets where the call starts. Each new snapshot gets `metadata`, and goes to `save`."""
        self._point, self._metadata, self._save = point, metadata, save

    @property
    def results(self) -> tuple[tuple[bytes, ...], ...]:
        """Each worker's statistics of the epochs that are finished."""
        position = self._point.start.position if self._point else None
        return position.results if position else ()

    def count_restart(self) -> None:
        self._restarts[len(self.results)] += 1

    def attempt(self, order: str) -> ResumePoint:
        """Tells the workers where to continue. `order` stands for the batches as they are now."""
        assert self._point is not None
        point = self._point
        if point.order != order and point.midway is not None:
            warnings.warn(
                "The data has another fingerprint than before, as it may after a shuffle in "
                f"Spark. Epoch {point.start.epoch + 1} starts again, so that it trains on each row "
                "once.",
                stacklevel=1,
            )
        self._point = point = replace(
            point, order=order, midway=point.midway if point.order == order else None
        )
        start = point.start if point.start.position else None
        if (latest := point.midway or start) is not None:
            self.latest = replace(latest, metadata=self._metadata)
        elif self.latest is not None:  # the call's first epoch starts again
            self.latest = point.start
        return ResumePoint(
            start=start,
            midway=point.midway,
            restarts=dict(self._restarts),
            snapshot_seconds=SNAPSHOT_SECONDS,
            metadata=self._metadata,
        )

    def receive(self, snapshot: Snapshot) -> None:
        assert self._point is not None
        self.latest = snapshot = replace(snapshot, metadata=self._metadata)
        if snapshot.position is not None and snapshot.position.step:
            self._keep(replace(self._point, midway=snapshot))
        elif snapshot.position is not None:
            self._keep(replace(self._point, start=snapshot, midway=None))

    def finish(self) -> None:
        """Marks the call as finished, unless the workers' last snapshot has done so."""
        assert self._point is not None
        start = self._point.start
        if start.position and not start.position.finished:
            ended = replace(start, position=replace(start.position, finished=True))
            self._keep(replace(self._point, start=ended))

    def _keep(self, point: SavedRun) -> None:
        self._point = point
        self._save(point)

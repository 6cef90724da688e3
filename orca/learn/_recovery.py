"""The driver's side of surviving a loss: tries a call again, and keeps what it is to go on from."""

from __future__ import annotations

import logging
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol, TypeVar

from learn.marker import Attempt
from learn.snapshot import Snapshot
from orca.learn._checkpoint_file import Trail
from orca.learn._checkpoints import Checkpoints
from orca.learn._crew import CrewSettings
from ray_context.errors import NodeLostError, ResourceError, StoreFullError, WorkerLostError
from ray_context.sizing import WorkerShape

T = TypeVar("T")

SNAPSHOT_SECONDS = 5.0

_LOG = logging.getLogger("orca")


class Workers(Protocol):
    """An estimator's Crew, or those of a user's own loop."""

    @property
    def settings(self) -> CrewSettings: ...

    def shape(self) -> WorkerShape: ...

    def was_lost(self) -> bool: ...

    def await_nodes(self, shape: WorkerShape) -> None: ...


def persevere(
    crew: Workers,
    attempt: Callable[[WorkerShape], T],
    on_restart: Callable[[], None] = lambda: None,
    *,
    kept: str = "The estimator keeps its last snapshot.",
) -> T:
    """The user's own exceptions pass through: only a loss is worth another attempt.

    `kept` tells, on giving up, what is left of the work.
    """
    most, causes = crew.settings.max_failures, list[str]()
    if crew.was_lost():
        _LOG.warning("A worker was lost while idle. New workers start from the last snapshot.")
        on_restart()
    shape = crew.shape()  # once, since a cluster's own size shrinks with each node that it loses
    while True:
        try:
            crew.await_nodes(shape)
            return attempt(shape)
        except (WorkerLostError, NodeLostError) as loss:
            causes.append(str(loss))
            if len(causes) > most:
                raise WorkerLostError(
                    f"Gave up after {len(causes)} failure(s), since max_failures is {most}. "
                    f"{kept}\n{_listed(causes)}",
                    getattr(loss, "rank", None),
                ) from loss
            _LOG.warning("Restart %d of at most %d. %s", len(causes), most, loss)
            on_restart()
        except ResourceError as shortage:
            if not causes or isinstance(shortage, StoreFullError):
                raise
            raise ResourceError(
                f"The workers cannot be restarted. {shortage} With min_workers=, a call goes on "
                f"with fewer. {kept}\n{_listed(causes)}"
            ) from None


def _listed(causes: list[str]) -> str:
    return "\n".join(f"{number}. {cause}" for number, cause in enumerate(causes, 1))


class Journal:
    """How far one call of fit has got, over all its attempts."""

    def __init__(self, trail: Trail, checkpoints: Checkpoints | None) -> None:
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
            self._trail = Trail(order=order, start=trail.start)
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
            self._keep(Trail(order=self._trail.order, start=snapshot))

    def finish(self) -> None:
        if (start := self._start) and start.bookmark and not start.bookmark.finished:
            ended = replace(start, bookmark=replace(start.bookmark, finished=True))
            self._keep(replace(self._trail, start=ended))

    def _keep(self, trail: Trail) -> None:
        self._trail = trail
        if self._checkpoints is not None:
            self._checkpoints.write_soon(trail)

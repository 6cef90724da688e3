"""What the driver keeps and shows of a run's reports, over all its attempts."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from learn.channel import Progress
from learn.errors import CheckpointError
from learn.own_loop.contents import Contents
from learn.own_loop.link import Reported
from orca.learn._progress import Display
from orca.learn._screens import Status
from orca.train._checkpoint import Checkpoint

_LOG = logging.getLogger("orca")


@dataclass(frozen=True)
class Report:
    """One call of `report`, as a callback on the driver gets it."""

    rank: int
    metrics: dict[str, Any]
    checkpoint: Checkpoint | None = None  # only ever rank 0's


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `run` gives."""

    returns: list[Any]  # what the loop returned, by rank
    history: list[dict[str, Any]]  # the metrics of rank 0's reports
    checkpoint: Checkpoint | None  # the last, or else that from which the run began
    restarts: int
    seed: int


class Bar(Display):
    """A loop may report at every step, so a log gets only the last report of each epoch."""

    _furthest = 0  # epoch, of any data set
    _untold: Status | None = None

    def show(self, progress: Progress) -> None:
        if (progress.epoch or 0) > self._furthest:
            self._furthest = progress.epoch or 0
            self._tell_last_report()
        super().show(progress)

    def show_metrics(self, metrics: dict[str, Any]) -> None:
        self._course.report({str(k): v for k, v in metrics.items() if isinstance(v, int | float)})
        self._untold = self._course.status(is_over=True)

    def close(self, mishap: str | None = None) -> None:
        self._tell_last_report()
        super().close(mishap)

    def _tell_last_report(self) -> None:
        if self._untold is not None:
            self._tell(self._untold)
            self._untold = None


class Record:
    def __init__(
        self, start: Contents | None, callbacks: Sequence[Callable[[Report], object]], path: Any
    ) -> None:
        self.latest = start
        self._callbacks, self._path = callbacks, path
        self._history: list[dict[str, Any]] = []
        self._settled = 0  # the reports up to the latest checkpoint
        self._restarts = 0
        self._has_own, self._has_ignored = False, False

    def rewind(self) -> None:
        """Forgets what the next attempt will report again."""
        self._restarts += 1
        del self._history[self._settled :]

    def receive(self, bar: Bar, rank: int, message: Any) -> None:
        if isinstance(message, Progress) and rank == 0:
            bar.show(message)
        if not isinstance(message, Reported):
            return
        self._has_ignored |= message.checkpoint_ignored
        if rank == 0 and message.metrics:
            self._history.append(dict(message.metrics))
            bar.show_metrics(message.metrics)
        checkpoint = None
        if message.contents is not None:
            self.latest, self._settled, self._has_own = message.contents, len(self._history), True
            self._save(checkpoint := Checkpoint(message.contents))
        for callback in self._callbacks:
            callback(Report(rank, message.metrics, checkpoint))

    def result(self, returns: list[Any], seed: int) -> Result:
        if self._has_ignored and not self._has_own:
            warnings.warn(
                "No checkpoint was kept, since only rank 0's count and it reported none. Pass "
                "checkpoint= to report where world_rank() is 0.",
                stacklevel=3,
            )
        return Result(
            returns=returns,
            history=self._history,
            checkpoint=None if self.latest is None else Checkpoint(self.latest),
            restarts=self._restarts,
            seed=seed,
        )

    def _save(self, checkpoint: Checkpoint) -> None:
        if self._path is None:
            return
        try:
            checkpoint.save(self._path)
        except CheckpointError as error:  # not worth the run, whose result holds it too
            _LOG.warning("A checkpoint was not saved. %s", error)

"""One call of an estimator's fit, which Tune takes an epoch at a time.

It is one call, on a thread of its own, since callbacks such as EarlyStopping keep their state for
the length of a call.
"""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from learn.state.resume_point import ResumePoint
from learn.state.snapshot import Snapshot
from orca.automl._pattern import EstimatorSpec
from orca.automl._trials.workers import Quarters, TrialWorkerManager
from ray_context.errors import WorkerError
from ray_context.workers.call import GRACE_SECONDS

_LOOK_SECONDS = 0.5


class StuckError(WorkerError):
    """The trial's own process is of no more use."""


class _StoppedError(Exception):
    pass


class _InTrial:
    """Mixed into the estimator: its data is described already, and it begins where it is told."""

    _begins: Snapshot | None
    _manager: TrialWorkerManager
    _report: Callable[[ResumePoint], None]

    def _describe(self, data: Any, *_: Any, **__: Any) -> Any:
        return data

    def _resume_point(self, *_: Any) -> tuple[ResumePoint, Callable[[ResumePoint], None]]:
        return ResumePoint(start=self._begins or self._manager.snapshot), self._report

    def _display(self, label: str, bar: bool | None, *rest: Any, **named: Any) -> Any:
        return super()._display(label, False, *rest, **named)  # type: ignore[misc]


class Epochs:
    """Gets every snapshot of the trial's estimator, and pauses it after each epoch."""

    def __init__(
        self,
        pattern: EstimatorSpec,
        config: dict[str, Any],
        quarters: Quarters,
        fit: Callable[[Any], Any],
    ) -> None:
        self.estimator = pattern.copy(
            config, manager=partial(TrialWorkerManager, quarters), mixin=_InTrial
        )
        self.estimator._report, self.estimator._log_level = self._report, logging.WARNING
        self.latest: Snapshot | None = None  # from the end of an epoch, or of the call
        self._quarters, self._fit = quarters, fit
        self._outcomes: queue.SimpleQueue[Snapshot | BaseException | None] = queue.SimpleQueue()
        self._turn, self._is_stopped = threading.Semaphore(0), False
        self._thread: threading.Thread | None = None

    def go_on_from(self, snapshot: Snapshot, *, same_config: bool) -> None:
        if not same_config:  # the saved optimizer would undo a new learning rate
            snapshot = replace(snapshot, state=self.estimator._weights_of(snapshot).state)
        self.latest = snapshot

    def next(self, meanwhile: Callable[[], None]) -> dict[str, Any] | None:
        """Trains one more epoch, and gives its statistics. None when the call has returned."""
        if self._thread is None:
            self.estimator._begins = self.latest
            self._thread = threading.Thread(target=self._run, name="orca-trial", daemon=True)
            self._thread.start()
        else:
            self._turn.release()
        while True:
            try:
                outcome = self._outcomes.get(timeout=_LOOK_SECONDS)
            except queue.Empty:
                meanwhile()
                if self._quarters.is_stuck:
                    raise StuckError(
                        "The trial stopped making progress. If one step can take longer than "
                        f"{self.estimator._manager.settings.timeout:g} s, pass a larger timeout=."
                    ) from None
                continue
            if isinstance(outcome, BaseException):
                raise outcome
            return None if outcome is None else dict(outcome.history[-1])

    def stop(self) -> bool:
        """Whether the call has ended."""
        self._is_stopped = True
        self._turn.release()
        if self._thread is not None and not self._quarters.is_stuck:
            self._thread.join(10 * GRACE_SECONDS)
        return self._thread is None or not self._thread.is_alive()

    def _run(self) -> None:
        try:
            self._fit(self.estimator)
        except Exception as error:
            self._outcomes.put(error)
        except BaseException as error:  # sys.exit(), which Ray would take for the actor's own
            failure = WorkerError(f"The trial raised {error!r}.")
            failure.__cause__ = error
            self._outcomes.put(failure)
        else:
            self._outcomes.put(None)

    def _report(self, point: ResumePoint) -> None:
        if point.start.position is not None and not self._is_stopped:
            is_new = self.latest is None or point.start.epoch > self.latest.epoch
            self.latest = point.start
            if is_new:
                self._outcomes.put(point.start)
                self._turn.acquire()
        if self._is_stopped:
            raise _StoppedError

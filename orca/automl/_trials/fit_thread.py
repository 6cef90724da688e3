"""Runs one call of an estimator's `fit` so that Tune can advance it one epoch at a time.

Tune calls a trainable's `step` once per epoch. Calling `fit` once per epoch would reset callbacks
such as EarlyStopping, which keep their state for the length of a call. So there is a single call,
on its own thread, which pauses after each epoch.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from typing import Any

from learn.state.resume_point import ResumePoint
from learn.state.snapshot import Snapshot
from orca.automl._trials.workers import TrialWorkerManager
from orca.learn._reporting.listener import FitListener
from orca.learn._spec import EstimatorSpec
from ray_context.errors import WorkerError
from ray_context.workers.call import GRACE_SECONDS

_POLL_SECONDS = 0.5
_STOP_SECONDS = 10 * GRACE_SECONDS


class TrialStuckError(WorkerError):
    """Raised when training hangs in the trial's own process, which must then be replaced."""


class FitThread(FitListener):
    """Builds an estimator, calls its `fit` on a thread, and listens for the end of each epoch."""

    def __init__(
        self,
        spec: EstimatorSpec,
        workers: TrialWorkerManager,
        fit_arguments: dict[str, Any],
        initial: Snapshot,
        checkpoint: Snapshot | None,
    ) -> None:
        """The call starts from `initial`, or continues from `checkpoint` if there is one."""
        self.spec = spec
        self.latest = checkpoint  # The snapshot from the end of the last epoch, or of the call.
        self._workers, self._fit_arguments, self._initial = workers, fit_arguments, initial
        # The thread sends an epoch's statistics, an exception, or None when `fit` has returned.
        self._outcomes = queue.SimpleQueue[dict[str, Any] | BaseException | None]()
        self._may_continue = threading.Semaphore(0)
        self._thread = threading.Thread(target=self._run, name="orca-trial", daemon=True)

    def next_epoch(self, while_waiting: Callable[[], None]) -> dict[str, Any] | None:
        """Trains one more epoch and returns its statistics, or None if `fit` has returned."""
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._may_continue.release()
        while True:
            try:
                outcome = self._outcomes.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                while_waiting()
                self._raise_if_stuck()
                continue
            if isinstance(outcome, BaseException):
                raise outcome
            return outcome

    def stop(self) -> bool:
        """Asks `fit` to return, and returns whether the thread has ended."""
        self.should_stop = True
        self._may_continue.release()
        if self._thread.is_alive() and not self._workers.is_stuck:
            self._thread.join(_STOP_SECONDS)
        return not self._thread.is_alive()

    def on_resume_point(self, point: ResumePoint) -> None:
        """Runs on the fit's thread, and blocks it after each new epoch until Tune wants another."""
        if point.start is None or self.should_stop:
            return
        is_new_epoch = self.latest is None or point.start.epoch > self.latest.epoch
        self.latest = point.start
        if is_new_epoch:
            self._outcomes.put(dict(point.start.history[-1]))
            self._may_continue.acquire()

    def _run(self) -> None:
        try:
            estimator = self.spec.build(
                self._initial,
                workers=self._workers,
                listeners=[self],
                resume_point=ResumePoint(start=self.latest) if self.latest else None,
            )
            estimator.fit(**self._fit_arguments)
        except Exception as error:
            self._outcomes.put(error)
        except BaseException as error:
            # If the user's sys.exit() reached Ray, Ray would end the whole actor.
            failure = WorkerError(f"The trial raised {error!r}.")
            failure.__cause__ = error
            self._outcomes.put(failure)
        else:
            self._outcomes.put(None)

    def _raise_if_stuck(self) -> None:
        if self._workers.is_stuck:
            raise TrialStuckError(
                "The trial stopped making progress. If one step can take longer than "
                f"{self.spec.worker_settings.timeout:g} s, pass a larger timeout=."
            ) from None

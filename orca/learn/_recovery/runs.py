"""Decides which run each of an estimator's fits belongs to, and saves that run's progress."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from dataclasses import replace

from learn.data.preprocessor import FittedPreprocessor
from learn.state.resume_point import ResumePoint
from learn.state.snapshot import Snapshot
from orca.data.storage import Location
from orca.learn._output_folder import LAST_CHECKPOINT, check_folder
from orca.learn._recovery.checkpoint_file import StateFormat
from orca.learn._recovery.checkpoint_folder import CheckpointFolder
from orca.learn._recovery.identity import Run, RunIdentity
from orca.learn._recovery.job import Job
from orca.learn._recovery.resuming import find_resume_point
from orca.learn._reporting.listener import FitListener

# After Ctrl-C, fit waits this long for the last checkpoint, which then finishes in the background.
_INTERRUPT_SECONDS = 0.5
# After SIGTERM the process exits, and by default Kubernetes kills it 30 s after the signal.
_TERMINATION_SECONDS = 20.0


class RunTracker:
    """Remembers the run that an estimator's weights come from, and writes its checkpoints."""

    def __init__(self, model_dir: Location, state_format: StateFormat, timeout: float) -> None:
        self.model_dir = model_dir
        self._folder = CheckpointFolder(model_dir, state_format)
        self._timeout = timeout
        self._run: Run | None = None
        self._is_finished = False

    @property
    def preprocessor(self) -> FittedPreprocessor | None:
        """What the current run's preprocessor has learnt, which a resumed run may have brought."""
        return None if self._run is None else self._run.preprocessor

    def forget_run(self) -> None:
        """Makes the next fit a new run. Call it when loaded weights replace the estimator's."""
        self._run = None

    def begin(
        self, job: Job, snapshot: Snapshot, start_hash: str | None
    ) -> tuple[ResumePoint, Snapshot]:
        """Returns where a call begins, and the snapshot that its runners are to be built from.

        Args:
            snapshot: The estimator's state now.
            start_hash: A hash of that state, or None for a new model.
        """
        identity = job.identity(start_hash)
        continued_run = self._run_continued_by(identity)
        self._run = continued_run or Run(secrets.token_hex(4), identity, job.learnt_preprocessor)
        if job.request.resume:
            self.flush()
            found = find_resume_point(
                self._folder,
                self._run,
                knows_rows=job.train.selection is not None,
                order_for=job.order_fingerprint,
                can_load=job.model.can_load,
            )
            if found is not None:
                self._run, point = found
                self._is_finished = point.is_finished
                seed = job.seed_for(point.epoch_start)
                return point, replace(point.initial or snapshot, seed=seed)
        point = ResumePoint(initial=snapshot, order=job.order_fingerprint(snapshot))
        self._is_finished = False
        if continued_run is not None:  # so that resume=True finds this call, and not the one before
            self.save(point)
        return point, snapshot

    def save(self, point: ResumePoint) -> None:
        """Writes a checkpoint of the current run in the background."""
        assert self._run is not None
        self._is_finished = point.is_finished
        self._folder.write_soon(self._run, point)

    def flush(self) -> None:
        """Waits for the last checkpoint, and raises if it cannot be written."""
        self._folder.flush(self._timeout)

    def wait_after(self, error: BaseException) -> None:
        """Gives the last checkpoint time to be written, and notes on the error if it was not."""
        timeout = self._timeout
        if isinstance(error, SystemExit):
            timeout = _TERMINATION_SECONDS
        elif isinstance(error, KeyboardInterrupt):
            timeout = _INTERRUPT_SECONDS
        if self._folder.wait(timeout) and self._folder.failure is not None:
            error.add_note(
                f"The last checkpoint was not written. {self._folder.failure} The estimator holds "
                "the state so far: call save_checkpoint with a path that can be written."
            )

    def _run_continued_by(self, identity: RunIdentity) -> Run | None:
        """Returns the estimator's last run, if a call with this identity continues it."""
        if self._run is None:
            return None
        last = self._run.identity
        identity = identity.with_start_of(last)
        if identity.changed_settings(last) or (self._is_finished and identity.changed_code(last)):
            return None
        return replace(self._run, identity=identity)


class CheckpointListener(FitListener):
    """Writes one fit's checkpoints to the model_dir, and `last.ckpt` once the fit has finished."""

    def __init__(self, runs: RunTracker, save_model: Callable[[Location], None]) -> None:
        self._runs = runs
        self._save_model = save_model

    def on_start(self) -> None:
        check_folder(self._runs.model_dir)

    def on_resume_point(self, point: ResumePoint) -> None:
        self._runs.save(point)

    def on_end(self) -> None:
        try:
            self._save_model(self._runs.model_dir / LAST_CHECKPOINT)
        finally:
            self._runs.flush()

    def on_error(self, error: BaseException) -> None:
        self._runs.wait_after(error)

"""Works out which run each of an estimator's fits belongs to, and where that run stands."""

from __future__ import annotations

import secrets
from dataclasses import replace

from learn.state.snapshot import Snapshot
from orca.data.storage import Location
from orca.learn._recovery.checkpoint_file import SavedRun, StateFormat
from orca.learn._recovery.checkpoint_folder import CheckpointFolder
from orca.learn._recovery.identity import Run, RunIdentity
from orca.learn._recovery.job import Job
from orca.learn._recovery.resuming import find_resume_point

# After Ctrl-C, the last checkpoint gets this long. It is then finished in the background.
_INTERRUPT_SECONDS = 0.5
# After SIGTERM the process exits, and Kubernetes kills it 30 s after the signal by default.
_TERMINATION_SECONDS = 20.0


class RunTracker:
    """Saves an estimator's progress in its model_dir, under the run that it belongs to."""

    def __init__(self, model_dir: Location, states: StateFormat, timeout: float) -> None:
        self.folder, self._timeout = CheckpointFolder(model_dir, states), timeout
        self._run: Run | None = None  # the run that the estimator's weights come from
        self._is_finished = False

    def forget_run(self) -> None:
        """Called when the estimator's weights are replaced from outside."""
        self._run = None

    def begin(
        self, job: Job, snapshot: Snapshot, start_hash: str | None
    ) -> tuple[SavedRun, Snapshot]:
        """Returns where the call begins, and the snapshot that its workers are to be built from.

        Args:
            snapshot: The estimator's state now.
            start_hash: A hash of that state, or None for a new model.
        """
        identity = job.identity(start_hash)
        continued = self._continued_by(identity)
        self._run = continued or Run(secrets.token_hex(4), identity)
        if job.request.resume:
            self.flush()
            if found := find_resume_point(
                self.folder,
                self._run,
                knows_rows=job.train.selection is not None,
                order_for=job.order_for,
                fits=job.model.fits,
            ):
                self._run, saved = found
                self._is_finished = saved.is_finished
                # In a call's first epoch, the start is the estimator as that call found it.
                snapshot = snapshot if saved.start.position else saved.start
                return saved, replace(snapshot, seed=job.seed_for(saved.start))
        point, self._is_finished = SavedRun(start=snapshot, order=job.order_for(snapshot)), False
        if continued:  # so that resume=True finds this call, and not the one before
            self.save(point)
        return point, snapshot

    def _continued_by(self, identity: RunIdentity) -> Run | None:
        """Returns the estimator's last run, if a call with this identity goes on with it."""
        if self._run is None:
            return None
        last = self._run.identity
        identity = identity.with_start_of(last)
        if identity.changed_settings(last) or (self._is_finished and identity.changed_code(last)):
            return None
        return Run(self._run.id, identity)

    def save(self, point: SavedRun) -> None:
        assert self._run is not None
        self._is_finished = point.is_finished
        self.folder.write_soon(self._run, replace(point, identity=self._run.identity))

    def flush(self) -> None:
        """Waits for the last checkpoint, and raises if it cannot be written."""
        self.folder.flush(self._timeout)

    def wait_after(self, error: BaseException) -> None:
        """Gives the last checkpoint time to be written, and notes on the error if it was not."""
        timeout = self._timeout
        if isinstance(error, SystemExit):
            timeout = _TERMINATION_SECONDS
        elif isinstance(error, KeyboardInterrupt):
            timeout = _INTERRUPT_SECONDS
        if self.folder.wait(timeout) and self.folder.failure is not None:
            error.add_note(
                f"The last checkpoint was not written. {self.folder.failure} The estimator holds "
                "the state so far: call save_checkpoint with a path that can be written."
            )

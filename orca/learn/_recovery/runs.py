"""Works out which run each of an estimator's fits belongs to, and where that run stands."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from dataclasses import replace

from learn.snapshot import Snapshot
from orca.data.storage import Location
from orca.learn._recovery.checkpoint_file import ResumePoint, StateFormat
from orca.learn._recovery.checkpoint_folder import CheckpointFolder
from orca.learn._recovery.identity import Run, RunIdentity
from orca.learn._recovery.resuming import find_resume_point

# After Ctrl-C, the last checkpoint gets this long. It is then finished in the background.
_INTERRUPT_SECONDS = 0.5
# After SIGTERM the process exits, and Kubernetes kills it 30 s after the signal by default.
_TERMINATION_SECONDS = 20.0


class RunTracker:
    """Saves an estimator's progress in its model_dir, under the run that it belongs to."""

    def __init__(self, model_dir: Location, states: StateFormat) -> None:
        self.folder = CheckpointFolder(model_dir, states)
        self._run: Run | None = None  # the run that the estimator's weights come from
        self._is_finished = False

    def forget_run(self) -> None:
        """Called when the estimator's weights are replaced from outside."""
        self._run = None

    def begin(self, identity: RunIdentity) -> bool:
        """Starts a new run, or returns True if this call goes on with the estimator's last one."""
        if self._run is not None:
            last = self._run.identity
            continued = identity.with_start_of(last)
            is_changed = self._is_finished and continued.changed_code(last)
            if not (is_changed or continued.changed_settings(last)):
                self._run = Run(self._run.id, continued)
                return True
        self._run, self._is_finished = Run(secrets.token_hex(4), identity), False
        return False

    def resume(
        self,
        *,
        knows_rows: bool,
        order_for: Callable[[Snapshot], str],
        fits: Callable[[Snapshot], bool],
    ) -> ResumePoint | None:
        """Switches to a saved run of the same identity, if there is one, and returns its place."""
        assert self._run is not None
        found = find_resume_point(
            self.folder,
            self._run,
            knows_rows=knows_rows,
            order_for=order_for,
            fits=fits,
        )
        if found is None:
            return None
        self._run, point = found
        self._is_finished = point.is_finished
        return point

    def save(self, point: ResumePoint) -> None:
        assert self._run is not None
        self._is_finished = point.is_finished
        self.folder.write_soon(self._run, replace(point, identity=self._run.identity))

    def wait_after(self, error: BaseException, timeout: float) -> None:
        """Gives the last checkpoint time to be written, and notes on the error if it was not."""
        if isinstance(error, SystemExit):
            timeout = _TERMINATION_SECONDS
        elif isinstance(error, KeyboardInterrupt):
            timeout = _INTERRUPT_SECONDS
        if self.folder.wait(timeout) and self.folder.failure is not None:
            error.add_note(
                f"The last checkpoint was not written. {self.folder.failure} The estimator holds "
                "the state so far: call save_checkpoint with a path that can be written."
            )

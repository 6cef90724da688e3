"""Chooses the checkpoint that `resume=True` continues, or logs why there is none."""

from __future__ import annotations

import logging
from collections.abc import Callable

from learn.errors import CheckpointError, DamagedFileError
from learn.state.snapshot import Snapshot
from orca.data import storage
from orca.learn._recovery.checkpoint_file import SavedRun, identity_in
from orca.learn._recovery.checkpoint_folder import CheckpointFile, CheckpointFolder
from orca.learn._recovery.identity import Run, RunIdentity

_LOG = logging.getLogger("orca")


def find_resume_point(
    folder: CheckpointFolder,
    wanted: Run,
    *,
    knows_rows: bool,
    order_for: Callable[[Snapshot], str],
    fits: Callable[[Snapshot], bool],
) -> tuple[Run, SavedRun] | None:
    """Returns the saved run that this call continues, and where. None means a new run.

    Args:
        wanted: The call's identity, and the id of the estimator's own run if it continues that.
        knows_rows: False for a data creator, whose rows cannot be compared.
        order_for: Gives the batches' fingerprint if the call were to continue a snapshot. That is
            all that a checkpoint of format 1 can be compared by.
        fits: Tells whether the model can load a snapshot. A model that makes its weights in
            its first step has no shapes in its identity.
    """
    files, identity = folder.files(), wanted.identity
    usable: list[tuple[str, SavedRun]] = []
    reasons: dict[str, str] = {}  # by run
    for run_id, newest in {file.run_id: file for file in reversed(files)}.items():
        if newest.identity_key not in (None, identity.key):
            continue
        point = _newest_whole(folder, [file for file in files if file.run_id == run_id])
        if point.identity is None and point.order != order_for(point.start):
            reasons[run_id] = (
                "the saved run differs in its rows, their order, the batches or the seed"
            )
        elif point.is_finished and (reason := _why_out_of_date(point, identity, knows_rows)):
            reasons[run_id] = reason
        elif not fits(point.latest):
            reasons[run_id] = "the saved run differs in the parameters' shapes"
        else:
            usable.append((run_id, point))

    def preference(saved: tuple[str, SavedRun]) -> tuple[bool, bool, bool, int]:
        run_id, point = saved
        has_same_code = point.identity is None or not identity.changed_code(point.identity)
        return run_id == wanted.id, not point.is_finished, has_same_code, point.latest.global_step

    if usable:
        run_id, point = max(usable, key=preference)
        return Run(run_id, identity), point
    if files:
        _LOG.warning(
            "resume=True starts a new run in %s, because %s.",
            folder.location.redacted,
            reasons.get(files[0].run_id) or _why_another_run(files[0], identity),
        )
    return None


def _newest_whole(folder: CheckpointFolder, files: list[CheckpointFile]) -> SavedRun:
    """Passes over damaged files. Any other failure to read, such as a timeout, is raised."""
    damages: list[str] = []
    for file in files:
        try:
            point = folder.read(file)
        except DamagedFileError as damage:
            damages.append(str(damage).rstrip(". "))
            continue
        if damages:
            _LOG.warning("%s. Resuming from %s.", "; ".join(damages), file.location.redacted)
        return point
    raise CheckpointError(
        f"No checkpoint can be resumed: {'; '.join(damages)}. Restore one of these files, or "
        "remove them to train from the start."
    )


def _why_out_of_date(finished: SavedRun, identity: RunIdentity, knows_rows: bool) -> str | None:
    if not knows_rows:
        return "the saved run has finished, and a data creator's rows may have changed since"
    if finished.identity is None:
        return "the saved run has finished, and an older orca did not record its code"
    if changed := identity.changed_code(finished.identity):
        return f"the finished run differs in {', '.join(changed)}"
    return None


def _why_another_run(newest: CheckpointFile, identity: RunIdentity) -> str:
    try:
        saved = identity_in(storage.read(newest.location), newest.location.redacted)
    except DamagedFileError:
        saved = None
    changed = identity.changed_settings(saved) if saved else ["its data or settings"]
    return f"the newest saved run differs in {', '.join(changed)}"

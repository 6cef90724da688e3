"""The attempts that a driver could make from what an undisturbed call of fit has sent."""

from learn.state.resume_point import ResumePoint
from learn.state.snapshot import Snapshot
from orca.learn._recovery.checkpoint_file import SavedRun, pack, unpack

EVERY_STEP = ResumePoint(snapshot_seconds=0)
_TIMES = ("seconds", "rows_per_second", "data_wait_seconds")


def attempts(sent, states):
    """By (epochs, steps of the next), and each through a checkpoint's bytes."""
    found, start = {}, Snapshot(seed=0)
    for snapshot in sent:
        if isinstance(snapshot, Snapshot) and snapshot.position and not snapshot.position.finished:
            start, midway = (start, snapshot) if snapshot.position.step else (snapshot, None)
            trail = unpack(pack(SavedRun(start=start, midway=midway), states), "file", states)
            begun = trail.start if trail.start.position else None
            found[snapshot.epoch, snapshot.position.step] = ResumePoint(
                start=begun, midway=trail.midway
            )
    return found


def timeless(stats):
    return {name: value for name, value in stats.items() if name not in _TIMES}

"""Makes the resume points that a driver could use, from the messages of an undisturbed fit."""

from dataclasses import replace

from learn.state.resume_point import ResumePoint
from learn.state.snapshot import Snapshot
from orca.learn._recovery.checkpoint_file import pack, unpack

EVERY_STEP = ResumePoint(snapshot_seconds=0)
_TIMES = ("seconds", "rows_per_second", "data_wait_seconds")


def attempts(sent, state_format):
    """Returns them by (finished epochs, steps of the next), each read back from a checkpoint."""
    found, point = {}, ResumePoint(initial=Snapshot(seed=0))
    for snapshot in sent:
        if isinstance(snapshot, Snapshot) and snapshot.position and not snapshot.position.finished:
            step = snapshot.position.step
            point = replace(point, midway=snapshot) if step else ResumePoint(start=snapshot)
            saved = unpack(pack(point, state_format), "file", state_format).point
            found[snapshot.epoch, step] = replace(saved, initial=None)
    return found


def timeless(stats):
    return {name: value for name, value in stats.items() if name not in _TIMES}

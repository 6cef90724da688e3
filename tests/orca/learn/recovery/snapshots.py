"""Makes snapshots like those that workers send, with made-up weights."""

from learn.state.snapshot import FitPosition, Snapshot, StateHandle


def snapshot(epoch, step=0, finished=False):
    results = ((b"stats",),) * epoch
    position = FitPosition(
        first_epoch=0, first_step=0, step=step, results=results, finished=finished
    )
    state = b"weights %d" % epoch * 99
    return Snapshot(
        seed=1, epoch=epoch, global_step=epoch, state=StateHandle(state), position=position
    )

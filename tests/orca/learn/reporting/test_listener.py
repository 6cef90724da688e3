"""A ListenerGroup starts and ends its listeners, and turns the workers' messages into events."""

import pytest

from learn.distributed.channel import Progress
from learn.state.snapshot import Snapshot
from orca.learn._reporting.listener import FitListener, ListenerGroup


class Recorder(FitListener):
    """Adds each event to a list that it shares, and raises in the hook that `fails_in` names."""

    def __init__(self, name, events, fails_in=None):
        self.name, self.events, self.fails_in = name, events, fails_in

    def record(self, event):
        self.events.append(f"{self.name} {event}")
        if event == self.fails_in:
            raise OSError(self.name)

    def on_start(self):
        self.record("start")

    def on_progress(self, progress):
        self.record(f"step {progress.step}")

    def on_epoch_end(self, stats):
        self.record(f"epoch {stats['epoch']}")

    def on_end(self):
        self.record("end")

    def on_error(self, error):
        self.record(f"error of {error}")


def after_epochs(count):
    return Snapshot(seed=0, history=tuple({"epoch": n + 1} for n in range(count)))


def test_a_listener_that_fails_to_end_does_not_keep_the_others_from_ending():
    events = []
    group = ListenerGroup(Recorder("a", events, fails_in="end"), Recorder("b", events))
    with pytest.raises(OSError, match="a"), group:
        pass
    assert events == ["b start", "a start", "a end", "b end"]


def test_only_the_listeners_that_started_hear_that_another_could_not():
    events = []
    listeners = Recorder("a", events), Recorder("b", events, "start"), Recorder("c", events)
    with pytest.raises(OSError, match="b"), ListenerGroup(*listeners):
        pytest.fail("the call ran")
    assert events == ["c start", "b start", "c error of b"]


def test_only_rank_0s_progress_and_new_epochs_are_reported():
    events = []
    group = ListenerGroup(Recorder("a", events))
    group.on_attempt_start(after_epochs(2))
    group.dispatch(1, Progress(step=7))
    group.dispatch(0, Progress(step=8))
    for count in (2, 3, 3):
        group.dispatch(0, after_epochs(count))
    assert events == ["a step 8", "a epoch 3"]

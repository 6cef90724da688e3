"""Outages of the ResourceManager that are too long to wait out on a real cluster."""

from types import SimpleNamespace

import pytest

from orca.errors import ContextError
from ray_context.modes.yarn import cluster_mode
from ray_context.modes.yarn.application import Report


@pytest.fixture
def follow(monkeypatch):
    """Follows an application whose states are scripted by the second. "DOWN" is no answer."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(cluster_mode, "time", clock)

    def run(states):
        def report():
            state = states[max(second for second in states if second <= clock.now)]
            if state == "DOWN":
                raise ContextError("YARN's ResourceManager could not be asked")
            return state and Report("application_1", state, "SUCCEEDED", "default", "", "")

        store = SimpleNamespace(read=lambda name, start: b"")
        return cluster_mode.follow(SimpleNamespace(report=report), store, 30)

    return run


@pytest.mark.parametrize("before", ["ACCEPTED", "RUNNING"])
def test_an_outage_longer_than_start_timeout_is_waited_out(follow, before):
    states = {0: before, 5: "DOWN", 600: "ACCEPTED", 610: "RUNNING", 700: "FINISHED"}
    assert follow(states).state == "FINISHED"


def test_an_outage_that_lasts_too_long_is_an_error(follow):
    with pytest.raises(ContextError, match="could not be asked"):
        follow({0: "RUNNING", 5: "DOWN", 2000: "FINISHED"})


def test_a_resourcemanager_that_has_forgotten_the_application(follow):
    with pytest.raises(ContextError, match=r"does not know the application.*recovery\.enabled"):
        follow({0: "RUNNING", 5: "DOWN", 20: None})

"""The store's resume point follows the workers' snapshots, and its state follows a fit's end."""

import pytest

from learn.state.resume_point import ResumePoint
from learn.state.snapshot import Snapshot
from orca.learn._recovery.state_store import StateStore
from tests.orca.learn.recovery.snapshots import snapshot


@pytest.fixture
def points():
    return []


@pytest.fixture
def store(points):
    """A store whose fit has begun its first attempt."""
    store = StateStore(Snapshot(seed=1))
    store.begin(ResumePoint(initial=store.snapshot), {"a": 1}, points.append)
    assert store.next_attempt("rows").latest is None
    return store


def test_a_restart_continues_from_the_newest_snapshot(store):
    store.on_snapshot(snapshot(1))
    store.on_snapshot(snapshot(1, 3))
    store.on_restart()
    point = store.next_attempt("rows")
    assert (point.start.epoch, point.midway.position.step, point.restarts) == (1, 3, {1: 1})
    assert store.snapshot.epoch == 0  # the state that the new runners are built from


def test_another_order_takes_the_fit_back_to_the_start_of_the_epoch(store):
    store.on_snapshot(snapshot(1))
    store.on_snapshot(snapshot(1, 3))
    with pytest.warns(UserWarning, match="order have changed.*Epoch 2 starts again"):
        point = store.next_attempt("other rows")
    assert (point.start.epoch, point.midway) == (1, None)
    assert (store.latest.position.step, store.latest.metadata) == (0, {"a": 1})


def test_another_order_in_the_first_epoch_drops_all_of_the_fits_steps(store):
    before = store.snapshot
    store.on_snapshot(snapshot(0, 3))
    with pytest.warns(UserWarning, match="Epoch 1 starts again"):
        assert store.next_attempt("other rows").latest is None
    store.on_error(RuntimeError())
    assert store.snapshot is before


def test_a_failed_fit_leaves_its_newest_snapshot_as_the_state(store):
    version = store.version
    store.on_snapshot(snapshot(2, 3))
    store.on_error(RuntimeError())
    state = store.snapshot
    assert (state.epoch, state.position, state.metadata) == (2, None, {"a": 1})
    assert store.version is not version


def test_the_last_point_of_a_successful_fit_is_finished(store, points):
    store.on_snapshot(snapshot(1))
    store.commit()
    store.on_end()
    assert [point.is_finished for point in points] == [False, True]


def test_a_new_fit_does_not_continue_one_whose_cleanup_was_interrupted(store):
    store.on_snapshot(snapshot(1))
    store.on_start()
    assert not store.has_resume_point
    assert store.latest is store.snapshot

"""Real workers are killed at a scripted rank and step, and the call ends as it would have."""

import os
import signal

import pytest
import ray

from orca.errors import WorkerLostError
from orca.learn._recovery import state_store
from ray_context.context import RayContext
from tests.conformance import reference
from tests.conformance.reference import FEATURES, assert_close, descend, frame, in_order, problem
from tests.faults import Fault, leaving_nothing
from tests.waiting import eventually

X, Y, WEIGHTS = problem(22)
IN_ORDER = {"batch_size": 4, "shuffle": False}
STEPS = 6


@pytest.fixture(autouse=True)
def snapshot_after_every_step(monkeypatch, spark):
    monkeypatch.setattr(state_store, "SNAPSHOT_SECONDS", 0)
    RayContext.get().cluster.pool.drop_idle()  # those of other frameworks


def after(steps):
    return descend(WEIGHTS, X, Y, "mse", in_order(22, 4, epochs=3)[:steps])


def loss_of(epoch):
    total = 0
    for step, rows in enumerate(in_order(22, 4), epoch * STEPS):
        weights, bias = after(step)
        total += len(rows) * reference.loss_and_slope("mse", X[rows] @ weights + bias, Y[rows])[0]
    return total / 22


def assert_undisturbed(kit, estimator, stats, restarts):
    assert_close(kit.weights(estimator), after(STEPS * len(restarts)))
    assert stats == [
        {"loss": pytest.approx(loss_of(epoch), rel=1e-5), "steps": STEPS, "restarts": count}
        for epoch, count in enumerate(restarts)
    ]


def test_a_worker_that_is_killed_in_a_step_costs_only_that_step(kit, spark, tmp_path, caplog):
    fault, steps = Fault(tmp_path / "fault", (2,)), Fault(tmp_path / "first steps", ())
    estimator = kit.linear(WEIGHTS, "mse")
    with leaving_nothing(estimator):
        stats = kit.fit(
            estimator,
            frame(spark, X, Y, [9, 13]),
            epochs=3,
            callbacks=[kit.failing(1, 3, fault), kit.failing(0, 0, steps)],
            feature_cols=FEATURES,
            label_cols=["y"],
            **IN_ORDER,
        )
    fault.assert_fired()
    assert_undisturbed(kit, estimator, stats, [0, 1, 0])
    assert steps.count == 3  # the epoch did not begin again
    assert "Restart 1 of at most 3. The worker of rank 1 was lost" in caplog.text


class WhenSaved:
    """A callback's attribute that, once armed, fires a fault when a snapshot takes its state."""

    def __init__(self, fault):
        self.fault, self.is_armed = fault, False

    def __call__(self):
        self.is_armed = True

    def state_dict(self):
        if self.is_armed:
            self.fault()
        return {}

    def load_state_dict(self, state):
        pass


class WhenBuilt:
    """A config value that fires a fault when a worker unpickles it after an earlier fault."""

    def __init__(self, fault, earlier):
        self.state = fault, earlier, os.getpid()

    def __setstate__(self, state):
        fault, earlier, driver = self.state = state["state"]
        if os.getpid() != driver and earlier.victims:
            fault()


@pytest.mark.slow
def test_a_loss_during_a_snapshot_and_another_during_the_restart_is_survived(kit, tmp_path):
    saving, building = Fault(tmp_path / "saving"), Fault(tmp_path / "building")
    trap = WhenSaved(saving)
    callback = kit.failing(0, 2, trap)
    callback.trap = trap
    estimator = kit.linear(WEIGHTS, "mse", config={"trap": WhenBuilt(building, saving)})
    with leaving_nothing(estimator):
        stats = kit.fit(estimator, (X, Y), epochs=2, callbacks=[callback], **IN_ORDER)
    saving.assert_fired()
    building.assert_fired()
    assert_undisturbed(kit, estimator, stats, [2, 0])


@pytest.mark.slow
def test_a_call_that_fails_too_often_gives_each_cause_and_keeps_its_last_state(kit, tmp_path):
    first = Fault(tmp_path / "first", ending=lambda: os._exit(7))
    second = Fault(tmp_path / "second")
    estimator = kit.linear(WEIGHTS, "mse", max_failures=1)
    callbacks = [kit.failing(1, 1, first), kit.failing(0, 4, second)]
    causes = r"(?s)max_failures is 1.*1\. .*rank 1 .*exit code 7\..*2\. .*rank 0 .*SIGKILL"
    with pytest.raises(WorkerLostError, match=causes):
        kit.fit(estimator, (X, Y), callbacks=callbacks, **IN_ORDER)
    first.assert_fired()
    second.assert_fired()
    # Those that rank 0 had sent and the driver had yet to fetch went with it.
    kept = kit.weights(estimator)
    (steps,) = (n for n in range(1, 5) if abs(after(n)[0] - kept[0]).max() < 1e-5)
    kit.fit(estimator, (X, Y), **IN_ORDER)
    batches = in_order(22, 4)
    assert_close(kit.weights(estimator), descend(WEIGHTS, X, Y, "mse", batches[:steps] + batches))


@pytest.mark.slow
def test_a_frozen_worker_counts_as_lost(kit, tmp_path):
    fault = Fault(tmp_path / "fault", ending=signal.SIGSTOP)
    estimator = kit.linear(WEIGHTS, "mse", timeout=15)
    with leaving_nothing(estimator):
        stats = kit.fit(estimator, (X, Y), callbacks=[kit.failing(1, 2, fault)], **IN_ORDER)
    fault.assert_fired()
    assert_undisturbed(kit, estimator, stats, [1])


@pytest.mark.slow
def test_evaluate_is_exact_after_a_loss_and_so_is_fit_after_one_while_idle(kit, spark, tmp_path):
    fault, idle = Fault(tmp_path / "fault", (5,)), Fault(tmp_path / "idle", (), None)

    def transform(batch):
        fault()
        idle()
        return batch

    estimator, df = kit.linear(WEIGHTS, "mse", metrics=["mae"]), frame(spark, X, Y)
    columns = {"feature_cols": FEATURES, "label_cols": ["y"], "transform": transform}
    errors = X @ WEIGHTS[:, 0] - Y
    assert kit.evaluate(estimator, df, batch_size=4, **columns) == pytest.approx(
        {"loss": (errors**2).mean(), "mae": abs(errors).mean()}, rel=1e-5
    )
    fault.assert_fired()

    os.kill(int(idle.record.read_text().split()[-1]), signal.SIGKILL)
    assert_undisturbed(kit, estimator, kit.fit(estimator, (X, Y), **IN_ORDER), [1])


@pytest.mark.slow
def test_training_goes_on_with_fewer_workers_and_the_next_call_takes_all(
    kit, tmp_path, monkeypatch, caplog
):
    fault, holders = Fault(tmp_path / "fault"), []
    on_restart = state_store.StateStore.on_restart

    def take_two_cores(store):
        holders.append(ray.util.placement_group([{"CPU": 2}]))
        assert holders[0].wait(60)
        on_restart(store)

    monkeypatch.setattr(state_store.StateStore, "on_restart", take_two_cores)
    estimator = kit.linear(WEIGHTS, "mse", workers=1, num_workers=2, min_workers=1)
    try:
        stats = kit.fit(estimator, (X, Y), callbacks=[kit.failing(1, 3, fault)], **IN_ORDER)
        assert len(estimator.remote_workers) == 1
    finally:
        for holder in holders:
            ray.util.remove_placement_group(holder)
    fault.assert_fired()
    assert "Continuing with 1 of 2 workers" in caplog.text
    assert eventually(lambda: ray.available_resources().get("CPU") == 2)

    stats += kit.fit(estimator, (X, Y), **IN_ORDER)
    assert len(estimator.remote_workers) == 2
    assert_undisturbed(kit, estimator, stats, [1, 0])

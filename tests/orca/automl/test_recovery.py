"""Tests that a trial continues from its checkpoint after a failure or a scheduler's pause."""

import os
import signal
import time

import psutil
import pytest
import ray

from orca.data import to_blocks
from orca.errors import WorkerError
from ray_context.workers import heartbeat
from tests.faults import Fault
from tests.orca.automl import reference
from tests.orca.automl.torch_models import fit, search, weights_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spark")]


@pytest.mark.parametrize(
    "ending",
    [signal.SIGKILL, signal.SIGSTOP, lambda: time.sleep(600)],
    ids=["killed", "frozen", "stuck"],
)
def test_a_trial_whose_process_is_lost_continues_from_its_last_epoch(ending, tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "PERIOD_SECONDS", 1)
    fault, auto = Fault(tmp_path / "fault", (3,), ending), search(timeout=5)
    table = fit(auto, [0.1], epochs=4, space={"at_step": fault})
    fault.assert_fired()
    assert fault.count == 5  # Only the third step ran twice.
    assert (table.restarts[0.1], table.epochs[0.1]) == (1, 4)
    assert weights_of(auto.get_best_model()) == pytest.approx(reference.weights([0.1] * 4)[-1])


def test_rows_that_are_lost_with_a_trial_are_converted_again(frames, tmp_path):
    owner = to_blocks(frames[0]).owners[0]
    pid = ray.get(owner.__ray_call__.remote(lambda _: os.getpid()))

    def lose_both():
        os.kill(pid, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

    fault, auto = Fault(tmp_path / "fault", (2,), lose_both), search()
    space = {"lr": 0.1, "batch_size": reference.FULL_BATCH, "at_step": fault}
    auto.fit(frames[0], 3, frames[1], search_space=space, **reference.COLUMNS)
    fault.assert_fired()
    assert not psutil.pid_exists(pid)
    assert weights_of(auto.get_best_model()) == pytest.approx(reference.weights([0.1] * 3)[-1])


def test_a_trial_that_is_always_lost_is_given_up(tmp_path):
    fault = Fault(tmp_path / "fault", (1,))
    with pytest.raises(WorkerError, match="max_failures is 0"):
        fit(search(max_failures=0), [0.1], space={"at_step": fault})
    fault.assert_fired()


def test_hyperband_pauses_trials_and_they_continue_exactly():
    rates = [0.01, 0.02, 0.03, 0.04, 0.05, 0.06]
    arguments = {"scheduler_params": {"reduction_factor": 2}}
    auto = search(resources_per_trial={"cpu": 2})
    table = fit(auto, rates, epochs=4, scheduler="hyperband", **arguments)
    assert table.epochs[rates[3:]].tolist() == [2, 4, 4]  # This bracket pauses after epoch 2.
    for rate, epochs in table.epochs.items():
        expected = reference.scores(reference.mse, rate, epochs)[-1]
        assert table.mse[rate] == pytest.approx(expected, rel=1e-5)


def test_a_rate_that_population_based_training_changes_takes_effect():
    params = {
        "time_attr": "training_iteration",
        "perturbation_interval": 2,
        "synch": True,
        "custom_explore_fn": lambda config: config | {"lr": 0.3},
    }
    auto = search(resources_per_trial={"cpu": 2})
    fit(auto, [0.01, 0.1], epochs=3, scheduler="pbt", scheduler_params=params)
    assert auto.get_best_config()["lr"] == 0.3
    expected = reference.weights([0.1, 0.1, 0.3])[-1]
    assert weights_of(auto.get_best_model()) == pytest.approx(expected, rel=1e-5)


def test_an_interrupt_is_raised_and_keeps_what_was_found(tmp_path):
    driver = os.getpid()
    fault = Fault(tmp_path / "fault", (3,), lambda: os.kill(driver, signal.SIGINT))
    auto = search()
    with pytest.raises(KeyboardInterrupt):
        fit(auto, [0.01], epochs=10_000, space={"at_step": fault})
    assert fault.victims
    epochs = auto.get_best_estimator().get_state_dict()["epoch"]
    assert epochs >= 2
    expected = reference.weights([0.01] * epochs)[-1]
    assert weights_of(auto.get_best_model()) == pytest.approx(expected, rel=1e-5)

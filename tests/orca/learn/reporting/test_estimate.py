"""The speed, the finished fraction and the time left, from scripted reports."""

import pytest

from learn.distributed.channel import Progress
from orca.learn._reporting.estimate import ProgressEstimate
from orca.learn._reporting.screens import Status
from tests.orca.learn.reporting.reports import stats, step


def test_speed_and_time_left_are_of_the_whole_call_and_not_of_earlier_ones():
    estimate = ProgressEstimate("fit")
    estimate.update(step(6, 1, 100.0, epochs=9))
    estimate.update(step(6, 5, 108.0, epochs=9))  # 2 s a step, and 35 of this call's 40 to go
    facts = ("50 rows/s", "01:10 left", "step 5/10", "loss=0.5")
    assert estimate.status() == Status("epoch 6/9", 5 / 40, facts)
    estimate.update(Progress())  # only a sign of life
    assert estimate.status().facts == facts


def test_validation_does_not_move_the_bar_and_counts_towards_the_time_left():
    estimate = ProgressEstimate("fit")
    estimate.update(step(1, 10, 0.0))
    estimate.update(step(None, 2, 5.0, steps=4))
    assert estimate.status() == Status("epoch 1/3", 1 / 3, ("validation step 2/4",))
    estimate.end_epoch(stats(1, val_loss=2.0))
    estimate.update(step(2, 10, 30.0, loss=0.75))
    facts = ("2,000 rows/s", "00:30 left", "step 10/10", "loss=0.75", "val_loss=2")
    assert estimate.status().facts == facts


def test_an_evaluation_ends_without_the_loss_of_one_rank():
    estimate = ProgressEstimate("evaluate")
    estimate.update(step(None, 1, 0.0))
    estimate.update(step(None, 4, 3.0))
    facts = ("100 rows/s", "00:06 left", "step 4/10", "loss=0.5")
    assert estimate.status() == Status("evaluate", 0.4, facts)
    assert estimate.status(is_over=True).facts == ("100 rows/s",)


def test_a_source_without_a_length_is_taken_to_be_as_long_as_its_last_epoch():
    estimate = ProgressEstimate("fit")
    estimate.update(step(1, 3, 0.0, steps=None))
    assert estimate.status() == Status("epoch 1/3", None, ("step 3", "loss=0.5"))
    estimate.end_epoch(stats(1))
    estimate.update(step(2, 5, 1.0, steps=None))
    assert estimate.status().fraction == 0.5


def test_epochs_are_numbered_as_the_call_does_also_if_one_sends_no_report():
    estimate, stages = ProgressEstimate("fit"), []
    estimate.update(step(1, 1, 0.0, steps=None))
    for epoch in (11, 12, 13):  # Keras's history goes on, while each call counts from 1
        estimate.end_epoch(stats(epoch))
        stages.append(estimate.epoch_summary().stage)
    assert stages == ["epoch 1/3", "epoch 2/3", "epoch 3/3"]


def test_a_restart_forgets_the_old_workers_timestamps():
    estimate = ProgressEstimate("fit")
    estimate.update(step(1, 1, 5000.0))
    estimate.update(step(2, 4, 5013.0))
    estimate.restart()
    estimate.update(step(2, 1, 7.0))
    estimate.update(step(2, 6, 17.0))
    assert estimate.status().facts[:2] == ("50 rows/s", "00:28 left")
    assert estimate.status().fraction == pytest.approx(16 / 30)

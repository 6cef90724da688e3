import math
from dataclasses import replace

import pytest

from learn.state.snapshot import Snapshot
from orca.automl._objective import Goal
from orca.automl._search.results import TrialResults
from orca.errors import DataError


def ledger_of(*reports):
    """Each report is a trial's number and a score."""
    ledger = TrialResults(Goal.of("accuracy", None, None, 1, compiled=False))
    for number, score in reports:
        config = {"net": {"width": number}}
        ledger.enter(str(number), number, config)
        result = {"accuracy": score, "epoch": 1, "time_total_s": 1.0, "config": config}
        ledger.note_epoch(str(number), result)
        ledger.note_saved(str(number), result, lambda: Snapshot(seed=0))
    return ledger


def test_of_equal_trials_the_first_sampled_wins_whenever_it_reports():
    ledger = ledger_of((0, math.nan), (3, 0.9), (1, 0.5), (2, 0.9), (4, 0.9))
    assert ledger.best.number == 2
    assert ledger.table()["config/net/width"].tolist() == [2, 3, 4, 1, 0]


def test_a_search_in_which_every_trial_diverges_has_found_nothing():
    with pytest.raises(DataError, match="accuracy was NaN in every epoch"):
        ledger_of((0, math.nan)).check()


def test_a_score_whose_weights_were_not_saved_does_not_count():
    ledger = ledger_of((0, 0.5))
    ledger.note_epoch("0", {"accuracy": 0.9, "epoch": 2, "time_total_s": 2.0})
    assert ledger.table().accuracy.tolist() == [ledger.best.score] == [0.5]


def test_a_models_own_metric_called_score_is_not_taken_for_the_goal():
    goal = Goal.of("auc", "max", None, 9, compiled=True)
    assert goal.judged({"epoch": 1, "val_score": 9.0, "val_auc": 0.7})["auc"] == 0.7


def test_under_a_scheduler_a_trial_that_diverges_ends():
    goal, stats = Goal.of(None, None, None, 9, compiled=False), {"epoch": 1, "val_loss": math.nan}
    assert not goal.judged(stats)["done"]
    assert replace(goal, ends_at_nan=True).judged(stats)["done"]

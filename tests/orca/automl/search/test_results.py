"""Tests how the trials' results are ranked."""

import math

import pytest

from learn.state.snapshot import Snapshot
from orca.automl._objective import Objective
from orca.automl._search.results import TrialResults
from orca.errors import DataError


def results_of(*reports):
    """Returns the results of a search, given (trial number, score) pairs."""
    results = TrialResults(Objective.of("accuracy", None, None, 1, has_compiled_metrics=False))
    for number, score in reports:
        config = {"net": {"width": number}}
        results.add_trial(str(number), number, config)
        result = {"val_accuracy": score, "epoch": 1, "time_total_s": 1.0, "config": config}
        results.record_epoch(str(number), result)
        results.record_checkpoint(str(number), result, lambda: Snapshot(seed=0))
    return results


def test_of_equal_trials_the_first_sampled_wins_whenever_it_reports():
    results = results_of((0, math.nan), (3, 0.9), (1, 0.5), (2, 0.9), (4, 0.9))
    assert results.best.trial_number == 2
    assert results.table()["config/net/width"].tolist() == [2, 3, 4, 1, 0]


def test_a_search_in_which_every_trial_diverges_has_found_nothing():
    with pytest.raises(DataError, match="accuracy was NaN in every epoch"):
        results_of((0, math.nan)).raise_if_unsuccessful()


def test_a_score_whose_weights_were_not_saved_does_not_count():
    results = results_of((0, 0.5))
    results.record_epoch("0", {"val_accuracy": 0.9, "epoch": 2, "time_total_s": 2.0})
    assert results.table().accuracy.tolist() == [results.best.score] == [0.5]


def test_the_score_is_also_found_by_its_name_in_the_history():
    table = results_of((0, 0.5)).table()
    assert list(table)[:3] == ["trial_id", "status", "accuracy"]
    assert table.set_index("trial_id")["val_accuracy"].tolist() == [0.5]

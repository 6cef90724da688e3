"""Tests how searchers and schedulers are created from their names."""

import pytest
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.bayesopt import bayesopt_search
from ray.tune.search.optuna import optuna_search

from orca.automl import hp
from orca.automl._objective import Objective
from orca.automl._search.algorithms import make_scheduler, make_searcher
from orca.errors import ArgumentError

OBJECTIVE = Objective.of("mse", None, None, 150, has_compiled_metrics=False)


def test_a_scheduler_by_name_allows_all_epochs():
    assert make_scheduler("AsyncHyperBand", None, OBJECTIVE)._max_t == 150
    assert make_scheduler("asha", {"max_t": 7}, OBJECTIVE)._max_t == 7
    assert make_scheduler("hyperband", None, OBJECTIVE)._max_t_attr == 150
    with pytest.raises(ArgumentError, match="after 100 epochs"):
        make_scheduler(ASHAScheduler(), None, OBJECTIVE)


def test_a_scheduler_by_name_counts_epochs_unless_it_is_given_seconds():
    by_epochs = make_scheduler("median_stopping_rule", None, OBJECTIVE)
    by_clock = make_scheduler("median_stopping_rule", {"grace_period": 30}, OBJECTIVE)
    assert (by_epochs._time_attr, by_epochs._grace_period) == ("training_iteration", 1)
    assert (by_clock._time_attr, by_clock._grace_period) == ("time_total_s", 30)


def test_a_seed_reaches_a_searcher_under_its_own_name():
    def suggested(seed):
        searcher = make_searcher("hyperopt", None, OBJECTIVE, seed)
        searcher.set_search_properties(None, None, {"lr": hp.uniform(0, 1)})
        return searcher.suggest("first")

    assert suggested(1) == suggested(1) != suggested(2)


def test_wrong_algorithms_are_refused():
    with pytest.raises(ArgumentError, match="Did you mean 'optuna'"):
        make_searcher("optunna", None, OBJECTIVE, None)
    with pytest.raises(ArgumentError, match="Did you mean 'grace_period'"):
        make_scheduler("asha", {"grace_time": 2}, OBJECTIVE)
    with pytest.raises(ArgumentError, match="refuses its scheduler_params: grace_period"):
        make_scheduler("asha", {"grace_period": 151}, OBJECTIVE)
    with pytest.raises(ArgumentError, match="without metric="):
        make_scheduler(ASHAScheduler(metric="loss", mode="min"), None, OBJECTIVE)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setattr(optuna_search, "ot", None)
    with pytest.raises(ArgumentError, match="pip install optuna"):
        make_searcher("optuna", None, OBJECTIVE, None)
    monkeypatch.setattr(bayesopt_search, "byo", object())
    with pytest.raises(ArgumentError, match=r"pip install bayesian-optimization==1\.4\.3"):
        make_searcher("bayesopt", None, OBJECTIVE, None)

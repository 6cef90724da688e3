"""Spaces, algorithms and resources, without a cluster."""

import subprocess
import sys

import numpy as np
import pytest
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.bayesopt import bayesopt_search
from ray.tune.search.optuna import optuna_search

from orca.automl import hp
from orca.automl._objective import Goal
from orca.automl._search import algorithms
from orca.automl._trials.resources import Demand
from orca.errors import ArgumentError, ResourceError

GOAL = Goal.of("mse", None, None, 150, compiled=False)


def drawn(domain):
    np.random.seed(0)
    return [domain.sample({}) for _ in range(300)]


@pytest.mark.parametrize(
    ("domain", "values"),
    [
        (hp.quniform(0, 1, 0.5), {0, 0.5, 1}),
        (hp.qloguniform(1, 3, 1, base=2), {1, 2, 3}),
        (hp.qrandn(10, 0.1, 5), {10}),
        (hp.randint(1, 4), {1, 2, 3}),
        (hp.qrandint(2, 6, 2), {2, 4, 6}),
        (hp.choice(range(2)), {0, 1}),
        (hp.sample_from(lambda: 7), {7}),
    ],
)
def test_a_discrete_domain_gives_just_its_values(domain, values):
    assert set(drawn(domain)) == values


def test_the_continuous_domains_have_their_distributions():
    assert np.median(drawn(hp.uniform(1, 100))) == pytest.approx(50, abs=8)
    assert np.median(drawn(hp.loguniform(1, 100))) == pytest.approx(10, abs=4)
    assert np.std(drawn(hp.randn(mean=5, std=3))) == pytest.approx(3, abs=0.4)


def test_choice_n_gives_each_subset_of_the_right_size():
    found = set(map(tuple, drawn(hp.choice_n([1, "b", 3], 2, 3))))
    assert found == {(1, "b"), (1, 3), ("b", 3), (1, "b", 3)}


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (hp.uniform, (2, 1), "lower bound comes first"),
        (hp.loguniform, (0, 1), "greater than 0"),
        (hp.quniform, (0, 1, 0), "q must be positive"),
        (hp.randint, (1, 1), "leaves out its upper bound"),
        (hp.choice, ([],), "at least one value"),
        (hp.grid_search, ("relu",), "takes a list"),
        (hp.choice_n, ([1, 2], 1, 3), "there are 2 categories"),
    ],
)
def test_a_wrong_domain_is_refused(make, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        make(*arguments)


def test_a_scheduler_by_name_allows_all_epochs():
    assert algorithms.scheduler("AsyncHyperBand", None, GOAL)._max_t == 150
    assert algorithms.scheduler("asha", {"max_t": 7}, GOAL)._max_t == 7
    assert algorithms.scheduler("hyperband", None, GOAL)._max_t_attr == 150
    with pytest.raises(ArgumentError, match="after 100 epochs"):
        algorithms.scheduler(ASHAScheduler(), None, GOAL)


def test_a_scheduler_by_name_goes_by_epochs_unless_it_is_given_seconds():
    by_epochs = algorithms.scheduler("median_stopping_rule", None, GOAL)
    by_clock = algorithms.scheduler("median_stopping_rule", {"grace_period": 30}, GOAL)
    assert (by_epochs._time_attr, by_epochs._grace_period) == ("training_iteration", 1)
    assert (by_clock._time_attr, by_clock._grace_period) == ("time_total_s", 30)


def test_a_seed_reaches_a_searcher_under_its_own_name():
    def suggested(seed):
        searcher = algorithms.searcher("hyperopt", None, GOAL, seed)
        searcher.set_search_properties(None, None, {"lr": hp.uniform(0, 1)})
        return searcher.suggest("first")

    assert suggested(1) == suggested(1) != suggested(2)


def test_wrong_algorithms_are_refused():
    with pytest.raises(ArgumentError, match="Did you mean 'optuna'"):
        algorithms.searcher("optunna", None, GOAL, None)
    with pytest.raises(ArgumentError, match="Did you mean 'grace_period'"):
        algorithms.scheduler("asha", {"grace_time": 2}, GOAL)
    with pytest.raises(ArgumentError, match="refuses its scheduler_params: grace_period"):
        algorithms.scheduler("asha", {"grace_period": 151}, GOAL)
    with pytest.raises(ArgumentError, match="without metric="):
        algorithms.scheduler(ASHAScheduler(metric="loss", mode="min"), None, GOAL)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setattr(optuna_search, "ot", None)
    with pytest.raises(ArgumentError, match="pip install optuna"):
        algorithms.searcher("optuna", None, GOAL, None)
    monkeypatch.setattr(bayesopt_search, "byo", object())
    with pytest.raises(ArgumentError, match=r"pip install bayesian-optimization==1\.4\.3"):
        algorithms.searcher("bayesopt", None, GOAL, None)
    program = "import sys; sys.modules['ray.tune'] = None; import orca.automl.hp"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install 'orca-estimator[tune]'" in ended.stderr


def test_workers_share_a_trials_resources():
    assert Demand.of(None, 3).placement.bundles == [{"CPU": 1}] * 3
    demand = Demand.of({"cpu": 4, "gpu": 2, "custom_resources": {"disk": 1}}, 2)
    assert demand.each == {"CPU": 2, "GPU": 1, "disk": 0.5}
    assert Demand.of({"cpu": 2}, 1).room([{"CPU": 5}, {"CPU": 3}, {}]) == 3
    with pytest.raises(ArgumentError, match="multiple of workers_per_trial"):
        Demand.of({"cpu": 3}, 2)


def test_a_worker_must_fit_on_one_node():
    with pytest.raises(ResourceError, match=r"4 CPU each, and Ray's nodes have 3 \+ 3 CPU"):
        Demand.of({"cpu": 4}, 1).room([{"CPU": 3}, {"CPU": 3}])

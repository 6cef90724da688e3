"""Tests how a trial's resources are divided among its workers and placed on nodes."""

import pytest

from orca.automl._trials.resources import TrialResources
from orca.errors import ArgumentError, ResourceError


def test_workers_share_a_trials_resources():
    assert TrialResources.of(None, 3).placement_group.bundles == [{"CPU": 1}] * 3
    resources = TrialResources.of({"cpu": 4, "gpu": 2, "custom_resources": {"disk": 1}}, 2)
    assert resources.per_worker == {"CPU": 2, "GPU": 1, "disk": 0.5}
    assert TrialResources.of({"cpu": 2}, 1).max_concurrent_trials([{"CPU": 5}, {"CPU": 3}, {}]) == 3
    with pytest.raises(ArgumentError, match="multiple of workers_per_trial"):
        TrialResources.of({"cpu": 3}, 2)


def test_a_worker_must_fit_on_one_node():
    with pytest.raises(ResourceError, match=r"4 CPU each, and Ray's nodes have 3 \+ 3 CPU"):
        TrialResources.of({"cpu": 4}, 1).max_concurrent_trials([{"CPU": 3}, {"CPU": 3}])

"""What a loop's calls send, and what the driver makes of it."""

import os
from unittest import mock

import numpy as np
import pytest
import torch

from learn.distributed.worker_info import WorkerInfo
from learn.own_loop import backends
from learn.own_loop.checkpoint import CheckpointData
from orca import train
from orca.errors import ArgumentError, ContextError, WorkerLostError
from tests.orca.train.fake_worker import worker


def test_metrics_become_plain_values():
    with worker() as channel:
        loss = torch.tensor(1.0, requires_grad=True) / 2
        train.report({"loss": loss, "by": {"class": np.arange(2)}, "note": "x"})
        with pytest.raises(ArgumentError, match="'model' holds a Linear"):
            train.report({"model": torch.nn.Linear(1, 1)})
        with pytest.raises(ArgumentError, match="report takes a dict"):
            train.report(0.5)
    assert repr(channel.reports[0].metrics) == "{'loss': 0.5, 'by': {'class': [0, 1]}, 'note': 'x'}"


def test_a_loop_that_ignores_its_checkpoint_is_refused():
    with worker(start=CheckpointData()) as channel:
        with pytest.raises(ArgumentError, match="get_checkpoint"):
            train.report({}, checkpoint={})
        train.get_checkpoint()
    assert not channel.reports
    with pytest.raises(ArgumentError, match="get_checkpoint"), worker(start=CheckpointData()):
        train.report({"a loop": "that has no epoch left, and returns a new model"})


@pytest.mark.usefixtures("in_this_process")
def test_a_checkpoint_of_another_rank_is_not_read_and_is_an_error_if_there_is_no_other(tmp_path):
    def loop():
        if train.world_rank() == 1:
            train.report({"n": 1}, checkpoint=tmp_path / "which only rank 0 has")
        return "a model"

    with pytest.raises(train.ResultError, match="only the checkpoints of rank 0") as caught:
        train.run(loop, num_workers=2, progress_bar=False)
    result = caught.value.result
    assert (result.returns, result.history, result.checkpoint) == (["a model"] * 2, [], None)


@pytest.mark.usefixtures("in_this_process")
def test_a_restart_forgets_the_reports_after_the_checkpoint():
    def loop():
        if not (checkpoint := train.get_checkpoint()):
            train.report({"n": 0})
            train.report({}, checkpoint={"state": 7})
        train.report({"n": 1})
        if not checkpoint:
            raise WorkerLostError("scripted", 0)
        return checkpoint["state"]

    result = train.run(loop, progress_bar=False)
    assert (result.restarts, result.returns, result.history) == (1, [7], [{"n": 0}, {"n": 1}])


@pytest.mark.usefixtures("in_this_process")
def test_the_bar_shows_the_metrics(capsys):
    train.run(lambda: train.report({"auc": 0.75}))
    assert "auc=0.75" in capsys.readouterr().err


def test_with_a_gpu_each_worker_has_the_variables_of_a_node_of_its_own():
    with mock.patch.dict(os.environ):
        backends.set_rank_variables(
            WorkerInfo(rank=3, size=4, local_rank=1, has_gpu=True), local_size=2, node_rank=1
        )
        names = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK")
        assert [os.environ[name] for name in names] == ["3", "0", "1", "3"]


def test_misplaced_calls_name_the_remedy():
    with pytest.raises(ContextError, match=r"world_rank\(\) works only in a worker"):
        train.world_rank()
    with worker({"x": [1]}), pytest.raises(ArgumentError, match="Did you mean 'train'"):
        train.get_dataset_shard("Train")
    with worker(backend="tf2"), pytest.raises(ArgumentError, match="backend='torch_distributed'"):
        train.prepare_model(torch.nn.Linear(1, 1))

"""What a loop's calls send, and what the driver makes of it."""

import os
from unittest import mock

import numpy as np
import pytest
import torch

from learn.distributed.worker_info import WorkerInfo
from learn.own_loop import backends
from learn.own_loop.contents import Contents
from learn.own_loop.link import Reported
from orca import train
from orca.errors import ArgumentError, CheckpointError, ContextError
from orca.train._record import Bar, Record
from tests.orca.train.fake_worker import worker


def receive(record, *messages, rank=0, bar=None):
    for message in messages:
        record.receive(bar or Bar("run", bar=False, log_level=30), rank, message)


def test_metrics_become_plain_values():
    with worker() as link:
        loss = torch.tensor(1.0, requires_grad=True) / 2
        train.report({"loss": loss, "by": {"class": np.arange(2)}, "note": "x"})
        with pytest.raises(ArgumentError, match="'model' holds a Linear"):
            train.report({"model": torch.nn.Linear(1, 1)})
        with pytest.raises(ArgumentError, match="report takes a dict"):
            train.report(0.5)
    assert repr(link.reports[0].metrics) == "{'loss': 0.5, 'by': {'class': [0, 1]}, 'note': 'x'}"


def test_a_checkpoint_of_another_rank_is_not_read_and_is_an_error_if_there_is_no_other(tmp_path):
    with worker(rank=1, size=2) as link:
        train.report({"n": 1}, checkpoint=tmp_path / "which only rank 0 has")
    receive(record := Record(None, [], None), *link.sent, rank=1)
    with pytest.raises(train.ResultError, match="only rank 0's count") as caught:
        record.result(["a model"], 0)
    result = caught.value.result
    assert (result.returns, result.history, result.checkpoint) == (["a model"], [], None)


def test_a_loop_that_ignores_its_checkpoint_is_refused():
    with worker(start=Contents()) as link:
        with pytest.raises(ArgumentError, match="get_checkpoint"):
            train.report({}, checkpoint={})
        train.get_checkpoint()
    assert not link.reports
    with pytest.raises(ArgumentError, match="get_checkpoint"), worker(start=Contents()):
        train.report({"a loop": "that has no epoch left, and returns a new model"})


def test_a_restart_forgets_the_reports_after_the_checkpoint():
    record = Record(None, [], None)
    receive(record, Reported({"n": 0}), Reported({}, Contents(seed=7)), Reported({"n": 1}))
    record.rewind()
    receive(record, Reported({"n": 1}))
    assert record.latest.seed == 7
    assert record.result([], 0).history == [{"n": 0}, {"n": 1}]


def test_the_bar_shows_the_metrics(capsys):
    bar = Bar("run", bar=True, log_level=30)
    receive(Record(None, [], None), Reported({"auc": 0.75}), bar=bar)
    bar.close()
    assert "auc=0.75" in capsys.readouterr().err


def test_with_a_gpu_each_worker_is_announced_as_a_node_of_its_own():
    with mock.patch.dict(os.environ):
        backends.announce(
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


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"backend": "horovd"}, ArgumentError, "Did you mean 'horovod'"),
        ({"fn": None}, ArgumentError, "Pass it uncalled"),
        ({"fn": lambda a, b: 0}, ArgumentError, "must take one argument"),
        ({"config": [1]}, ArgumentError, "config must be a dict"),
        ({"config": {"rows": (n for n in ())}}, ArgumentError, "'rows', a generator"),
        ({"datasets": [1]}, ArgumentError, "dict by name"),
        ({"datasets": {"val": 1}, "replicate": ["vall"]}, ArgumentError, "Did you mean 'val'"),
        ({"callbacks": [object()]}, ArgumentError, "functions of one Report"),
        ({"num_workers": 2, "workers_per_node": 2}, ArgumentError, "not both"),
        ({"seed": -1}, ArgumentError, "seed must be"),
        ({"resume_from_checkpoint": 3}, ArgumentError, "a dict, a path or a Checkpoint"),
        ({"resume_from_checkpoint": __file__}, CheckpointError, "from_directory"),
        ({"checkpoint_path": os.path.dirname(__file__)}, CheckpointError, "is a folder"),
    ],
)
def test_run_refuses_bad_arguments_before_it_needs_a_context(options, kind, words):
    with pytest.raises(kind, match=words):
        train.run(**{"fn": lambda config: 0} | options)

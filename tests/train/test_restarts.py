"""Where a loop goes on after a restart, and when there is none."""

import ast
import time
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from learn.own_loop import contents_file
from learn.own_loop.contents import Contents
from learn.own_loop.session import Job
from orca import train
from orca.errors import ArgumentError, WorkerError, WorkerLostError
from orca.learn._crew import CrewSettings
from orca.train import _team, _worker
from ray_context.errors import SilenceError
from tests.train.alone import ids, shard, worker

HUNDRED = {"id": np.arange(100)}


def saved(link, number=0):
    """Through the file, which must keep all that a restart needs."""
    return contents_file.unpack(contents_file.pack(link.reports[number].contents), "", trusted=True)


def numbers(epochs):
    return [epoch.epoch for epoch in epochs]


def positions(link):
    return [(r.contents.epochs["train"], r.contents.steps["train"]) for r in link.reports]


def test_only_the_phase_that_was_open_is_resumed():
    with worker(HUNDRED) as link:
        for _ in range(2):
            for epoch in train.get_dataset_shard().iter_epochs(3):
                list(epoch.iter_batches(50))
                train.report({}, checkpoint={})
        train.report({}, checkpoint={})
    own = shard(HUNDRED, start=saved(link, 1))
    assert [numbers(own.iter_epochs(3)) for _ in range(2)] == [[2], [0, 1, 2]]
    own = shard(HUNDRED, start=saved(link, 3))
    with pytest.warns(UserWarning, match="from call 2 of iter_epochs"):
        assert numbers(own.iter_epochs(3)) == [0, 1, 2]
    assert numbers(own.iter_epochs(3)) == [1, 2]
    with pytest.warns(UserWarning, match="outside any loop of iter_epochs"):
        assert numbers(shard(HUNDRED, start=saved(link, 6)).iter_epochs(2)) == [0, 1]
    assert numbers(shard(HUNDRED, start=Contents(epochs={"train": 2})).iter_epochs(3)) == [2]


@pytest.mark.parametrize("inner", ["val", "train"])
def test_an_inner_iter_epochs_is_whole_after_a_restart(inner):
    def loop():
        train.get_checkpoint()
        for epoch in train.get_dataset_shard().iter_epochs(4):
            list(epoch.iter_batches(50))
            for check in train.get_dataset_shard(inner).iter_epochs(1):
                list(check.iter_batches(50))
                train.report({"epoch": epoch.epoch}, checkpoint={})

    with worker(HUNDRED, names=("train", "val")) as link:
        loop()
    with worker(HUNDRED, names=("train", "val"), start=saved(link, 1)) as link:
        loop()
    assert [report.metrics["epoch"] for report in link.reports] == [2, 3]


@pytest.mark.parametrize("counted", [False, True])
def test_a_pass_within_another_leaves_the_epoch_open(counted):
    with worker(HUNDRED) as link:
        own = train.get_dataset_shard()
        for epoch in own.iter_epochs(1) if counted else [own]:
            for _ in epoch.iter_batches(40):
                next(own.iter_batches(10))
                list(own.iter_batches(50, shuffle=False))
                train.report({}, checkpoint={})
    assert positions(link)[:2] == [(0, 1), (0, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("distributed", [False, True])
def test_tensorflow_counts_only_the_batches_that_the_loop_has_had(distributed):
    import tensorflow as tf

    strategy = tf.distribute.MirroredStrategy(["CPU:0"]) if distributed else None
    with worker(HUNDRED, backend="tf2") as link:
        for epoch in train.get_dataset_shard().iter_epochs(1):
            for _ in epoch.to_tf(25, strategy=strategy):
                time.sleep(0.1)  # for any thread to read ahead
                train.report({}, checkpoint={})
    assert positions(link) == [(0, 1), (0, 2), (0, 3), (1, 0)]


def test_a_batch_that_is_copied_ahead_does_not_count():
    with (
        mock.patch.multiple(
            torch.cuda, Stream=mock.DEFAULT, stream=nullcontext, current_stream=mock.DEFAULT
        ) as cuda,
        worker(HUNDRED) as link,
    ):
        loader = train.get_dataset_shard().to_torch(50, device="cuda", transform=lambda _: "text")
        for _ in loader:
            assert cuda["Stream"].return_value.record_event.call_count == 2
            train.report({}, checkpoint={})
    assert positions(link) == [(0, 1), (1, 0)]


@pytest.fixture
def within_an_epoch():
    with worker(HUNDRED, 0, 4) as link:
        next(batches := train.get_dataset_shard().iter_batches(5))
        train.report({}, checkpoint={})
        batches.close()
    return saved(link)


def test_an_epoch_that_starts_again_is_warned_of(within_an_epoch):
    with pytest.warns(UserWarning, match=r"1 batch\(es\) into epoch 0.*first_step="):
        whole = ids(shard(HUNDRED, 0, 4, start=within_an_epoch).iter_batches(5))
    with warnings.catch_warnings(action="error"):
        own = shard(HUNDRED, 0, 4, start=within_an_epoch)
        assert ids(own.iter_batches(5, first_step=1)) == whole[1:]


def test_first_step_is_refused_on_another_number_of_workers(within_an_epoch):
    own = shard(HUNDRED, 0, 2, start=within_an_epoch)
    for skip in (lambda: own.iter_batches(first_step=1), lambda: own.to_torch().skip(1)):
        with pytest.raises(ArgumentError, match=r"4 worker.*2 now.*first_step=0"):
            skip()
    whole = shard(HUNDRED, 0, 2, start=within_an_epoch, replicated=True)
    assert len(list(whole.iter_batches(5, first_step=1))) == 19


@pytest.mark.parametrize(
    ("finished", "raised", "kind"),
    [
        (True, SilenceError, WorkerError),
        (False, SilenceError, SilenceError),
        (True, WorkerLostError, WorkerLostError),
    ],
)
def test_only_a_silence_after_a_return_is_not_a_loss(finished, raised, kind):
    def run(function, *_, on_message=None, **__):
        if function is not _worker.train:
            return []
        if finished:
            on_message(0, _worker.Finished())
        raise raised("", 1)

    team = _team.Team(mock.Mock(CrewSettings, timeout=1, log_to_driver=False), None)
    with pytest.raises(WorkerError) as caught:
        team._run(mock.Mock(run=run), Job(backend="tf2", seed=0), None, print)
    assert type(caught.value) is kind


@pytest.mark.slow
def test_the_examples_trainer_resumes_within_an_epoch(tmp_path):
    import transformers

    # Only its classes, since the rest starts Spark.
    code = ast.parse((Path(__file__).parents[2] / "examples/own_loop_huggingface.py").read_text())
    code.body = [node for node in code.body if isinstance(node, ast.ClassDef)]
    exec(
        compile(code, "example", "exec"), example := {"transformers": transformers, "train": train}
    )

    def fit(output, folder=None):
        seen = []

        class Model(torch.nn.Linear):
            def forward(self, id):
                seen.append(id.tolist())
                return {"loss": self.weight.sum()}

        arguments = transformers.TrainingArguments(
            str(output), num_train_epochs=2, save_strategy="steps", save_steps=3, use_cpu=True
        )
        example["ShardTrainer"](
            Model(1, 1),
            arguments,
            train_dataset=train.get_dataset_shard().to_torch(20),
            callbacks=[example["Reporter"]()],
        ).train(resume_from_checkpoint=folder)
        return seen

    with worker(HUNDRED) as link:
        whole = fit(tmp_path / "whole")
    with worker(HUNDRED, start=saved(link)), train.get_checkpoint().as_directory() as folder:
        assert fit(tmp_path / "resumed", str(folder)) == whole[3:]
    assert len(whole) == 10

"""A data creator's own iterable, which is split if it is the same on every worker."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import IterableDataset

from learn.data.batch_digests import batch_digest
from learn.errors import DataError
from learn.pytorch.adapters.operator import TrainingOperator
from learn.pytorch.callbacks import Callback
from learn.pytorch.data.sources import to_comparable_arrays
from learn.state.resume_point import ResumePoint
from learn.state.snapshot import Snapshot
from tests.learn.pytorch.cases import parametrize_mostly_slow
from tests.learn.pytorch.reference import SGD, SPEC, assert_matches, mlp, plain_loop
from tests.learn.pytorch.workers import regression

X, Y = regression(24)


def batches(size=8, rows=slice(None)):
    return list(zip(*(torch.tensor(array[rows]).split(size) for array in (X, Y)), strict=True))


def expected(batch_size, rows=slice(None)):
    return plain_loop(mlp, SGD, nn.MSELoss(), X[rows], Y[rows], batch_size)


def generator(config, batch_size):
    yield from batches(batch_size)


def refilled(config, batch_size):
    x, y = torch.empty(batch_size, 3), torch.empty(batch_size, 1)
    for features, labels in batches(batch_size):
        yield x.copy_(features), y.copy_(labels)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def shuffled(config, batch_size):
    return iter(batches(batch_size, np.random.permutation(24)))


@parametrize_mostly_slow("workers", [2, 3], quick=[1])
def test_the_same_list_of_batches_counts_each_row_once(processes, workers):
    results = processes.fit(
        SPEC, lambda: batches(), 8, validation=lambda: batches(), workers=workers
    )
    [epoch] = results[0].stats
    assert (epoch.overall["num_samples"], epoch.overall["val_num_samples"]) == (24, 24)
    assert_matches(results, expected(8 * workers))


@parametrize_mostly_slow("creator", [generator, refilled, lambda: Stream()], quick=[1])
def test_batches_of_the_offered_size_train_as_in_one_process(processes, creator):
    assert_matches(processes.fit(SPEC, creator, 6), expected(6))
    assert_matches(processes.fit(SPEC, creator, 6, max_steps=2), expected(6, slice(12)))
    assert processes.evaluate(SPEC, creator, 6, max_steps=3)["num_samples"] == 18


def test_a_loss_on_the_global_batch_is_validated_in_lockstep(processes):
    spec = SPEC | {"loss": lambda output, y: ((output - y) ** 2).mean().sqrt()}
    alone, three = (processes.evaluate(spec, generator, 21, workers=workers) for workers in (1, 3))
    assert three == pytest.approx(alone)


def test_a_shuffling_iterable_goes_on_from_the_middle_of_an_epoch(processes):
    whole = processes.fit(SPEC, shuffled, 6, epochs=2, resume_point=ResumePoint(snapshot_seconds=0))
    assert [epoch.overall["num_samples"] for epoch in whole[0].stats] == [24, 24]
    snapshots = [sent for sent in whole[0].sent if isinstance(sent, Snapshot)]
    start = next(s for s in snapshots if (s.epoch, s.position.step) == (1, 0))
    midway = next(s for s in snapshots if (s.epoch, s.position.step) == (1, 2))
    resumed = processes.fit(
        SPEC, shuffled, 6, epochs=2, resume_point=ResumePoint(start=start, midway=midway)
    )
    assert resumed[0].stats[-1].overall["num_samples"] == 24
    assert_matches(resumed, whole[0].weights)


@parametrize_mostly_slow("call", ["fit", "evaluate"])
@pytest.mark.parametrize(
    ("creator", "message"),
    [
        (lambda: batches(2)[:4] + batches(2)[4 + dist.get_rank() :], "batch 5 of this pass"),
        (lambda: batches(2)[: 6 + dist.get_rank()], "batch 7 of this pass"),
        (lambda: batches(2, np.roll(np.arange(24), dist.get_rank())), "same rows in another order"),
    ],
    ids=["other rows", "another length", "another order"],
)
def test_iterables_that_are_neither_equal_nor_split_are_refused(processes, call, creator, message):
    with pytest.raises(DataError, match=message):
        getattr(processes, call)(SPEC, creator, 6)
    assert len(processes.errors) == 3


@pytest.mark.parametrize("is_split", [False, True])
def test_texts_and_dicts_are_compared(processes, is_split):
    class Ones(nn.Module):
        def forward(self, inputs):
            return inputs["mask"]

    def creator():
        names = [f"{n} of {dist.get_rank() * is_split}" for n in range(2)]
        return [({"text": names, "mask": torch.ones(2)}, torch.ones(2))] * 4

    assert processes.evaluate({"model": Ones}, creator, 6)["num_samples"] == (24 if is_split else 8)


def test_a_digest_sees_every_kind_of_value():
    class Graph:
        def __init__(self, value):
            self.edges, self.owner = torch.tensor([value]), self

    kinds = [
        lambda n: torch.tensor([n], dtype=torch.bfloat16),
        lambda n: torch.tensor([0, n]).to_sparse(),
        lambda n: np.array([f"{n}", None], object),
        lambda n: [{"a", f"{n}"}, 2.5],
        Graph,
    ]
    for kind in kinds:
        first, again, other = (batch_digest(kind(n), to_comparable_arrays) for n in (1, 1, 2))
        assert first == again != other


def test_workers_that_leave_validation_early_keep_nobody_waiting(processes):
    class Leaving(TrainingOperator):
        def validate(self, val_iterator, info, metrics):
            for _ in zip(range(dist.get_rank()), val_iterator, strict=False):
                pass
            dist.barrier()

    results = processes.evaluate(SPEC | {"operator": Leaving}, generator, 6)
    assert results["num_samples"] == 2 * (0 + 1 + 2)


def test_one_rank_may_read_the_loaders_by_itself(processes):
    class Reading(Callback):
        def after_train_epoch(self, runner):
            if runner.rank == 0:
                loaders = runner.train_loader, runner.val_loader
                runner.put("records", [sum(len(x) for x, _ in loader) for loader in loaders])

    results = processes.fit(
        SPEC, generator, 6, validation=generator, epochs=2, callbacks=[Reading()]
    )
    assert results[0].records == [8, 8]

"""A fit that continues from any of its snapshots ends as the uninterrupted fit did."""

import copy
import random

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from learn.errors import CheckpointError
from learn.pytorch.callbacks import Callback, MainCallback
from learn.pytorch.saving import checkpoint
from learn.state.snapshot import Snapshot, StateHandle
from orca.learn.pytorch._framework import STATE_FORMAT
from tests.learn.pytorch.cases import parametrize_mostly_slow
from tests.learn.pytorch.workers import regression
from tests.learn.resume_points import EVERY_STEP, attempts, timeless

DATA = regression(25)


def spec(*middle):
    def model(config):
        return nn.Sequential(nn.Linear(3, 6), *copy.deepcopy(middle), nn.Tanh(), nn.Linear(6, 1))

    return {
        "model": model,
        "optimizer": lambda model, config: torch.optim.Adam(model[-1].parameters(), 0.05),
        "scheduler_creator": lambda optimizer, config: torch.optim.lr_scheduler.StepLR(
            optimizer, 1
        ),
        "loss": nn.MSELoss,
    }


def assert_resumes_alike(processes, spec, data, places, *, later=3, tolerance=0, **arguments):
    arguments = {"epochs": 3, "shuffle": None if callable(data) else True, **arguments}
    whole = processes.fit(spec, data, 6, resume_point=EVERY_STEP, **arguments)[0]
    found = attempts(whole.sent, STATE_FORMAT)
    for place in places:
        resumed = processes.fit(
            spec, data, 6, resume_point=found[place], workers=later, **arguments
        )[0]
        torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=tolerance)
        assert [timeless(stats.overall) for stats in resumed.stats] == [
            pytest.approx(timeless(stats.overall), abs=tolerance)
            for stats in whole.stats[place[0] :]
        ], place
        assert resumed.records == whole.records
    return whole


class Accumulating(MainCallback):
    """Its gradients span steps and epochs, and it draws from every generator."""

    def on_iter_backward(self, runner):
        (runner.loss * (1 + random.random() + np.random.rand())).backward()
        if runner.global_step % 3 == 2:
            runner.optimizer.step()
            runner.model.zero_grad()


class Patience:
    waited = 0


class Stateful(Callback):
    """Each way in which a callback keeps what decides the weights or the statistics."""

    def __init__(self):
        self.patience, self.epochs_begun, self.best = Patience(), 0, None

    def before_run(self, runner):
        runner.optimizer.add_param_group({"params": [runner.model[0].weight]})
        self.average = torch.optim.swa_utils.AveragedModel(runner.model)
        self.warmup = torch.optim.lr_scheduler.LambdaLR(runner.optimizer, lambda step: step / 9)
        self.live, self.groups = runner.model.state_dict(), runner.optimizer.param_groups
        self.dice = {"numpy": np.random.default_rng(0), "torch": [torch.Generator().manual_seed(0)]}
        runner.put("drift", nn.Parameter(torch.zeros(())))

    def before_train_epoch(self, runner):
        self.epochs_begun += 1
        self.error = torchmetrics.MeanAbsoluteError(sync_on_compute=False)
        if self.epochs_begun == 2:
            runner.model.module[1].eval()

    def after_train_iter(self, runner):
        self.average.update_parameters(runner.model.module)
        self.warmup.step()
        self.groups[0]["eps"] = self.dice["numpy"].random()
        runner.get("drift").data += torch.rand((), generator=self.dice["torch"][0]) / 99
        self.live["0.bias"] += runner.get("drift").data
        self.error.update(runner.output, runner.target.reshape(-1, 1))
        runner.put("records", runner.get("records", 0) + runner.metrics_stats["train_loss"])

    def after_train_epoch(self, runner):
        runner.epoch_stats |= {"begun": self.epochs_begun, "error": self.error.compute().item()}
        self.best = self.best or copy.deepcopy(runner.model.module.state_dict())
        self.patience.waited += 1
        runner.stop = self.patience.waited == 3

    def after_run(self, runner):
        mixed = self.average.module.state_dict() | {"0.bias": self.best["0.bias"]}
        runner.model.load_state_dict(mixed)


@pytest.mark.filterwarnings("ignore:Detected call")
def test_every_snapshot_leads_to_the_same_bits(processes):
    model = spec(nn.BatchNorm1d(6), nn.Dropout(0.3))
    del model["scheduler_creator"]
    callbacks = [Accumulating(), Stateful()]
    arguments = {"callbacks": callbacks, "epochs": 9, "validation": DATA}
    places = [(epoch, step) for epoch in range(3) for step in range(6) if epoch or step]
    whole = assert_resumes_alike(processes, model, DATA, places, **arguments)
    assert [stats.overall["begun"] for stats in whole.stats] == [1, 2, 3]
    # After the last epoch, no hook makes that one again, and after_run might use it.
    with pytest.raises(CheckpointError, match=r"without Stateful\.error"):
        processes.fit(
            model, DATA, 6, resume_point=attempts(whole.sent, STATE_FORMAT)[3, 0], **arguments
        )


@parametrize_mostly_slow("later", [1, 2], quick=[1])
def test_other_workers_reach_the_same_weights_and_statistics(processes, later):
    assert_resumes_alike(
        processes, spec(), DATA, [(0, 2), (1, 0), (1, 4), (2, 5)], later=later, tolerance=1e-6
    )


def test_what_a_hook_takes_from_the_size_is_not_that_of_the_earlier_workers(processes):
    class Sized(Callback):
        def before_run(self, runner):
            self.size, self.steps = runner.size, 0

        def after_train_iter(self, runner):
            self.steps += 1
            runner.put("records", (self.size, self.steps))

    arguments = {"epochs": 2, "callbacks": [Sized()]}
    whole = processes.fit(spec(), DATA, 6, resume_point=EVERY_STEP, **arguments)[0]
    resume_point = attempts(whole.sent, STATE_FORMAT)[1, 2]
    assert processes.fit(spec(), DATA, 6, resume_point=resume_point, workers=2, **arguments)[
        1
    ].records == (2, 10)


def test_an_epoch_that_was_declared_the_last_is_finished(processes):
    class LastEpoch(Callback):
        def before_train_epoch(self, runner):
            runner.stop = runner.epochs == 1

    assert (
        len(assert_resumes_alike(processes, spec(), DATA, [(1, 2)], callbacks=[LastEpoch()]).stats)
        == 2
    )


def test_a_state_may_hold_arrays_and_one_that_cannot_be_read_back_is_not_written():
    def saved(value):
        state = checkpoint.dumps({"schedulers": [{"table": value}]})
        return checkpoint.state_to_file(Snapshot(seed=0, state=StateHandle(state)))

    loaded = Snapshot(
        seed=0, state=StateHandle(checkpoint.state_from_file(saved(np.arange(3.0)), "file"))
    )
    assert checkpoint.parts_of(loaded)["schedulers"][0]["table"].tolist() == [0, 1, 2]
    with pytest.raises(CheckpointError, match=r"holds .*Patience"):
        saved(Patience())


def test_max_steps_counts_from_where_the_call_began(processes):
    whole = assert_resumes_alike(
        processes, spec(), DATA, [(0, 3), (1, 1), (1, 2), (2, 0)], max_steps=7
    )
    assert [stats.overall["batch_count"] for stats in whole.stats] == [5, 2]


class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.rand(3), y


def loader(num_workers):
    return lambda config, batch_size: DataLoader(
        Noisy(*map(torch.tensor, DATA)), batch_size, shuffle=True, num_workers=num_workers
    )


def own_batches():
    return ((torch.randn(2, 3), torch.randn(2, 1)) for _ in range(4))


@pytest.mark.parametrize(
    "creator", [loader(0), pytest.param(loader(1), marks=pytest.mark.slow), own_batches]
)
def test_a_data_creator_draws_what_it_would_have(processes, creator):
    assert_resumes_alike(processes, spec(), creator, [(1, 2)], epochs=2)


def test_an_epoch_of_each_workers_own_batches_starts_again_on_other_workers(processes):
    whole = processes.fit(spec(), own_batches, 6, resume_point=EVERY_STEP)[0]
    resume_point = attempts(whole.sent, STATE_FORMAT)[0, 2]
    with pytest.warns(UserWarning, match="Epoch 1 starts again"):
        resumed = processes.fit(spec(), own_batches, 6, resume_point=resume_point, workers=2)[0]
    torch.testing.assert_close(
        resumed.weights, processes.fit(spec(), own_batches, 6, workers=2)[0].weights
    )


class KeepsAModule(Callback):
    best = None

    def after_train_epoch(self, runner):
        self.best = copy.deepcopy(runner.model.module)


class MakesItInTheFirstStep(Callback):
    best = None

    def after_train_iter(self, runner):
        self.best = self.best or copy.deepcopy(runner.model.module)


class MakesItInTheFirstEpoch(Callback):
    best = None

    def before_train_epoch(self, runner):
        self.best = self.best or copy.deepcopy(runner.model.module)


class HooksLate(Callback):
    def after_train_iter(self, runner):
        if runner.global_step == 1:
            runner.model.module[-1].weight.register_hook(torch.neg)


@pytest.mark.parametrize(
    ("kind", "place", "missing"),
    [
        (KeepsAModule, (1, 0), r"KeepsAModule\.best"),
        (MakesItInTheFirstStep, (0, 2), r"MakesItInTheFirstStep\.best"),
        (MakesItInTheFirstEpoch, (2, 0), r"MakesItInTheFirstEpoch\.best"),
        (HooksLate, (0, 2), "the hooks"),
        (HooksLate, (1, 0), "the hooks"),
    ],
)
def test_resuming_without_something_that_training_made_is_refused(processes, kind, place, missing):
    arguments = {"epochs": 3, "callbacks": [kind()], "workers": 1}
    whole = processes.fit(spec(), DATA, 6, resume_point=EVERY_STEP, **arguments)[0]
    resume_point = attempts(whole.sent, STATE_FORMAT)[place]
    with pytest.raises(CheckpointError, match=f"cannot be resumed without {missing}"):
        processes.fit(spec(), DATA, 6, resume_point=resume_point, **arguments)


def test_an_object_for_one_epoch_is_not_needed_after_the_last(processes):
    class Counts(Callback):
        def before_train_epoch(self, runner):
            self.error = torchmetrics.MeanAbsoluteError()

    class Ends(Callback):
        def after_run(self, runner):
            runner.put("records", "ended")

    assert_resumes_alike(processes, spec(), DATA, [(1, 0), (3, 0)], callbacks=[Counts(), Ends()])


@pytest.mark.parametrize("later", [3, 2])
def test_each_worker_gets_its_own_attributes_of_the_model(processes, later):
    class Marks(Callback):
        def before_run(self, runner):
            runner.model.place, runner.model.steps = (runner.rank, runner.size), 0

        def after_train_iter(self, runner):
            model = runner.model.module
            model.steps += 1
            runner.put("records", (model.place, model.steps))

    arguments = {"epochs": 2, "callbacks": [Marks()]}
    whole = processes.fit(spec(), DATA, 6, resume_point=EVERY_STEP, **arguments)[0]
    resume_point = attempts(whole.sent, STATE_FORMAT)[1, 2]
    resumed = processes.fit(spec(), DATA, 6, resume_point=resume_point, workers=later, **arguments)
    assert [result.records for result in resumed] == [((rank, later), 10) for rank in range(later)]

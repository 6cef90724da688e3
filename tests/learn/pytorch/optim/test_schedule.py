"""Schedulers are stepped as a plain loop would step them, and may be sized by the fit's steps."""

from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim.lr_scheduler import (
    ChainedScheduler,
    ConstantLR,
    CosineAnnealingLR,
    CyclicLR,
    LambdaLR,
    OneCycleLR,
    SequentialLR,
    StepLR,
)
from torch.utils.data import DataLoader, TensorDataset

from learn.errors import ArgumentError
from learn.pytorch.adapters.operator import TrainingOperator
from learn.pytorch.callbacks import Callback, CallbackList, MainCallback
from learn.pytorch.options import Options
from learn.pytorch.spec import TorchSpec
from learn.state.resume_point import ResumePoint
from learn.state.snapshot import Snapshot
from learn.step_options import StepOptions
from tests.learn.pytorch.cases import parametrize_mostly_slow
from tests.learn.pytorch.single_worker import (
    assert_all_ways_end_as,
    build,
    through_checkpoint,
    through_file,
)
from tests.learn.pytorch.workers import feed, regression
from tests.learn.resume_points import EVERY_STEP

X, Y = regression(9)  # three steps of up to 4 rows
COUNTS = {"steps_per_epoch": 3, "total_steps": 12}
SGD = partial(optim.SGD, lr=0.05, momentum=0.9)


def spec_of(creator, **more):
    parts = {"model": partial(nn.Linear, 3, 1), "optimizer": SGD, "loss": nn.MSELoss}
    return TorchSpec(**parts, scheduler_creator=creator, **more)


def fit(runner, *callbacks, data=(X, Y), size=4, resume_point=None, **length):
    options = Options(callbacks=CallbackList(list(callbacks)), **(length or {"epochs": 4}))
    runner.fit(feed(data, size), None, options, resume_point)
    return runner


def plain_loop(creator, units, config=COUNTS):
    model = build(spec_of(None)).model
    made = creator(optimizer := SGD(model.parameters()), config)
    schedulers = list(zip(made if isinstance(made, list) else [made], units.split(), strict=True))
    for _ in range(4):
        for x, y in zip(torch.tensor(X).split(4), torch.tensor(Y).split(4), strict=True):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            for scheduler in (x for x, unit in schedulers if unit == "batch"):
                scheduler.step()
        for scheduler in (x for x, unit in schedulers if unit == "epoch"):
            scheduler.step()
    return model.state_dict()


def assert_is_plain(runner, *loop):
    torch.testing.assert_close(runner.model.state_dict(), plain_loop(*loop), rtol=0, atol=0)


def one_cycle(optimizer, config):
    return OneCycleLR(optimizer, 0.1, epochs=4, steps_per_epoch=3)


def counted(optimizer, config):
    return OneCycleLR(optimizer, 0.1, total_steps=config["total_steps"])


def warm_up(optimizer, config):
    total = config["total_steps"]
    return LambdaLR(optimizer, lambda step: min(step / 2, (total - step) / (total - 2)))


def cyclic(optimizer, config):
    return CyclicLR(optimizer, 0.01, 0.1, step_size_up=2)


CASES = {
    "OneCycleLR": (one_cycle, "batch"),
    "CyclicLR": (cyclic, "batch"),
    "sized in epochs": (lambda o, c: OneCycleLR(o, 0.1, total_steps=4), "epoch"),
    "in a sequence": (
        lambda o, c: SequentialLR(o, [ConstantLR(o), OneCycleLR(o, 0.1, total_steps=10)], [2]),
        "batch",
    ),
    "in a chain": (lambda o, c: ChainedScheduler([cyclic(o, c), StepLR(o, 5)]), "batch"),
    "in a list": (lambda o, c: [cyclic(o, c), StepLR(o, 1)], "batch epoch"),
    "another kind": (lambda o, c: CosineAnnealingLR(o, 12), "epoch"),
    "total_steps": (counted, "batch"),
    "steps_per_epoch": (lambda o, c: StepLR(o, c["steps_per_epoch"] + 1, 0.5), "batch"),
    "get": (lambda o, c: CosineAnnealingLR(o, c.get("total_steps", 1000)), "batch"),
    "in a closure": (warm_up, "batch"),
    "read in a later step": (
        lambda o, c: LambdaLR(o, lambda step: 1.0 if step < 5 else 1 - step / c["total_steps"]),
        "batch",
    ),
    "one of a list is counted": (
        lambda o, c: [StepLR(o, 1, 0.5), warm_up(o, c), LambdaLR(o, lambda e: 0.9**e)],
        "epoch batch epoch",
    ),
}


@pytest.mark.filterwarnings("ignore:Detected call")
@parametrize_mostly_slow("name", CASES, quick=[0, 2])
def test_each_scheduler_is_stepped_as_it_needs_through_recovery_and_load(name):
    expected = plain_loop(*CASES[name])
    assert_all_ways_end_as(expected, spec_of(CASES[name][0]), (X, Y))


def test_three_workers_take_all_twelve_steps(processes):
    spec = vars(spec_of(counted)) | {"metrics": None}
    for result in processes.fit(spec, (X, Y), 4, epochs=4):
        assert result.state["schedulers"][0]["last_epoch"] == 12
        torch.testing.assert_close(result.weights, plain_loop(counted, "batch"))


@pytest.mark.parametrize("unit", ["epoch", "manual"])
@pytest.mark.parametrize("creator", [one_cycle, counted])
def test_scheduler_step_freq_overrides_the_chosen_unit(creator, unit):
    assert_is_plain(fit(build(spec_of(creator, scheduler_step=unit))), creator, unit)


def test_a_schedule_keeps_its_unit_over_several_calls():
    def in_epochs(optimizer, config):
        return OneCycleLR(optimizer, 0.1, total_steps=4)

    runner = fit(build(spec_of(one_cycle)), epochs=3)
    assert_is_plain(fit(runner, epochs=1), one_cycle, "batch")
    runner = fit(build(spec_of(in_epochs)), epochs=3)
    runner = build(spec_of(in_epochs), through_file(runner.snapshot()))
    assert_is_plain(fit(runner, epochs=1), in_epochs, "epoch")


def loader(config, size):
    return DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), size, drop_last=True)


def stream(config, size):
    yield from zip(torch.tensor(X).split(4), torch.tensor(Y).split(4), strict=True)


@pytest.mark.parametrize(
    ("settings", "call", "expected"),
    [
        ({}, {"epochs": 2}, (3, 6)),
        ({}, {"max_steps": 7}, (3, 7)),
        ({}, {"data": loader}, (2, 8)),
        ({"step_options": StepOptions(accumulate_steps=2)}, {"size": 8}, (2, 8)),
        ({"config": {"total_steps": 50}}, {}, (3, 50)),
        ({"config": {"steps_per_epoch": 5}}, {}, (5, 12)),
        ({"config": {"steps_per_epoch": 3}}, {"data": stream}, (3, 12)),
    ],
)
def test_the_counts_that_a_creator_finds(settings, call, expected):
    seen = []

    def creator(optimizer, config):
        seen.append((config["steps_per_epoch"], config["total_steps"]))
        assert {**config} == settings.get("config", {})
        return StepLR(optimizer, 1)

    runner = fit(build(spec_of(creator, **settings)), **call)
    assert seen == [expected]
    assert runner.scheduler.last_epoch == runner.global_step


def test_a_count_that_cannot_be_had_is_refused():
    with pytest.raises(ArgumentError, match=r"config\['total_steps'\].*cannot be counted"):
        fit(build(spec_of(counted)), data=stream)
    assert_is_plain(fit(build(spec_of(counted)), data=stream, max_steps=12), counted, "batch")


def test_evaluating_and_saving_before_the_first_fit_change_nothing():
    def creator(optimizer, config):
        return [ConstantLR(optimizer, 0.5), warm_up(optimizer, config)]

    runner = build(spec_of(creator))
    runner.evaluate(feed((X, Y), 4), Options(callbacks=CallbackList(None)))
    assert (runner.schedulers, runner.optimizer.param_groups[0]["lr"]) == ([], 0.05)
    runner = build(spec_of(creator), through_file(runner.snapshot()))
    assert_is_plain(fit(runner), creator, "epoch batch")


@pytest.mark.parametrize("creator", [one_cycle, counted, warm_up])
@pytest.mark.parametrize("callbacks", [(), (Callback(),)])
def test_a_fit_after_the_end_of_the_schedule_is_refused_before_it_trains(creator, callbacks):
    first = fit(build(spec_of(creator)))
    for runner in (first, build(spec_of(creator), through_file(first.snapshot()))):
        with pytest.raises(ArgumentError, match="sized for 12 steps and has 0 left"):
            fit(runner, *callbacks, epochs=1)
        assert runner.global_step == 12


def test_a_schedule_that_is_a_little_too_short_is_not_taken_for_one_in_epochs():
    class Stop(Callback):
        def after_train_iter(self, runner):
            runner.stop = runner.global_step == 8

    spec = spec_of(lambda optimizer: OneCycleLR(optimizer, 0.1, epochs=4, steps_per_epoch=9 // 4))
    with pytest.raises(ArgumentError, match=r"has 8 left, and the fit needs 12.*freq='epoch'"):
        fit(build(spec))
    with pytest.raises(ArgumentError, match="has 0 left"):
        fit(build(spec), Callback())
    assert fit(build(spec), Stop()).scheduler.last_epoch == 8


def test_a_run_that_is_resumed_for_another_length_keeps_its_schedule():
    whole = fit(build(spec_of(warm_up)), resume_point=EVERY_STEP)
    sent = {
        (x.epoch, x.position.step): x
        for x in whole.train_state.channel.sent
        if isinstance(x, Snapshot)
    }
    resume_point = ResumePoint(start=through_checkpoint(sent[1, 0]))
    shorter = fit(build(spec_of(warm_up)), resume_point=resume_point, epochs=3)
    expected = build(spec_of(warm_up), sent[3, 0]).model.state_dict()
    torch.testing.assert_close(shorter.model.state_dict(), expected, rtol=0, atol=0)
    with pytest.raises(ArgumentError, match="has 9 left, and the fit needs 15"):
        fit(build(spec_of(warm_up)), resume_point=resume_point, epochs=6)


def test_the_hook_is_called_when_a_scheduler_is_due():
    class Own(MainCallback):
        def on_lr_adjust(self, runner):
            runner.scheduler.step()

    assert_is_plain(fit(build(spec_of(counted)), Own()), counted, "batch")


def test_a_scheduler_that_a_callback_steps_too_is_refused():
    class Steps(Callback):
        def after_train_iter(self, runner):
            runner.scheduler.step()

    with pytest.raises(ArgumentError, match="stepped twice"):
        fit(build(spec_of(cyclic)), Steps())
    assert_is_plain(fit(build(spec_of(cyclic, scheduler_step="manual")), Steps()), cyclic, "batch")


def test_an_operator_gets_the_schedulers_that_the_fit_has_sized():
    class OwnBatch(TrainingOperator):
        def train_batch(self, batch, batch_info):
            return super().train_batch(batch, batch_info)

    class OwnEpoch(TrainingOperator):
        def train_epoch(self, iterator, info):
            for batch in iterator:
                self.train_batch(batch, {})
                self.scheduler.step()

    class Early(TrainingOperator):
        def setup(self, config):
            self.kept = self.scheduler

    for operator in (OwnBatch, OwnEpoch):
        assert_is_plain(fit(build(spec_of(counted, operator=operator))), counted, "batch")
    with pytest.raises(ArgumentError, match="does not exist yet in setup"):
        build(spec_of(counted, operator=Early))
    assert build(spec_of(counted, operator=Early, config=COUNTS)).operator.kept.total_steps == 12

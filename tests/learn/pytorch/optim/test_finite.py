"""A fit whose weights stop being finite raises, and nothing that it saves has such weights."""

import copy
import io
import re
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from learn.distributed.channel import File
from learn.distributed.worker_info import WorkerInfo
from learn.errors import NonFiniteError
from learn.pytorch.adapters.operator import TrainingOperator
from learn.pytorch.callbacks import Callback, CallbackList
from learn.pytorch.options import Options
from learn.pytorch.runner import TorchRunner
from learn.pytorch.saving.state_dicts import parts_of
from learn.pytorch.spec import TorchSpec
from learn.pytorch.strategy import Strategy
from learn.state.resume_point import ResumePoint
from learn.state.snapshot import Snapshot
from learn.step_options import StepOptions
from tests.learn.pytorch.cases import parametrize_mostly_slow
from tests.learn.pytorch.workers import RecordingChannel, feed, regression
from tests.learn.resume_points import EVERY_STEP

X, Y = regression(64)


def line(kind=nn.Linear):
    model = kind(3, 1)
    nn.init.ones_(model.weight), nn.init.zeros_(model.bias)
    return model


def spec(rate, model=line, **others):
    optimizer = partial(torch.optim.SGD, lr=rate)
    return {"model": lambda: model(), "optimizer": optimizer, "loss": nn.MSELoss, **others}


def alone(spec):
    return TorchRunner(
        TorchSpec(**spec), Strategy(WorkerInfo()), RecordingChannel(), Snapshot(seed=0)
    )


def fit(runner, *callbacks, data=(X, Y), resume_point=None, epochs=1):
    options = Options(callbacks=CallbackList(callbacks), epochs=epochs)
    return runner.fit(feed(data, 4), None, options, resume_point)


def plain_weights():
    """The weights after each step of the case in plain torch, for as long as they are finite."""
    model, found = line(), []
    optimizer = torch.optim.SGD(model.parameters(), 1e6)
    for x, y in zip(torch.tensor(X).split(4), torch.tensor(Y).split(4), strict=True):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        if not all(p.isfinite().all() for p in model.parameters()):
            return found
        found.append(copy.deepcopy(model.state_dict()))
    raise AssertionError("It did not diverge.")


def steps_in(error):
    return [int(number) for number in re.findall(r"step (\d+)", str(error))]


class SavesEachStep(Callback):
    def after_train_iter(self, runner):
        runner.save_checkpoint(f"{runner.global_step}.ckpt")


def test_only_finite_snapshots_and_files_are_sent():
    runner, expected = alone(spec(1e6)), plain_weights()
    with pytest.raises(NonFiniteError, match="'weight' held NaN or infinity") as raised:
        fit(runner, SavesEachStep(), resume_point=EVERY_STEP)

    assert steps_in(raised.value) == [len(expected) + 1, len(expected)]
    sent = runner.train_state.channel.sent
    snapshots = [parts_of(x) for x in sent if isinstance(x, Snapshot)]
    files = [torch.load(io.BytesIO(x.content)) for x in sent if isinstance(x, File)]
    for saved in (snapshots, files):
        torch.testing.assert_close([state["models"][0] for state in saved], expected)


class OwnLoop(TrainingOperator):
    def train_epoch(self, iterator, info):
        for x, y in iterator:
            self.optimizer.zero_grad()
            self.criterion(self.model(x), y).backward()
            self.optimizer.step()


@pytest.mark.parametrize("operator", [None, OwnLoop])
def test_all_workers_raise_the_same_error(processes, operator):
    with pytest.raises(NonFiniteError) as raised:
        processes.fit(spec(1e6, operator=operator), (X, Y), 4, epochs=3)
    assert [str(error) for error in processes.errors] == [str(raised.value)] * 3
    # A loop that reports no loss is checked when its epoch ends.
    step, kept = steps_in(raised.value)
    assert (step, kept) == (16, 0) if operator else step - len(plain_weights()) in (1, 2)


@parametrize_mostly_slow(
    "hook", ["after_train_iter", "after_train_epoch", "after_run"], quick=[0, 2]
)
def test_damage_on_one_worker_with_a_finite_loss_is_found(processes, hook):
    def spoil(self, runner):
        if runner.rank == 2 and runner.global_step == 16:
            runner.model.bias.data.fill_(np.inf)

    with pytest.raises(NonFiniteError, match=r"'bias' .* after step 16"):
        processes.fit(spec(0.1), (X, Y), 4, callbacks=[type("Spoil", (Callback,), {hook: spoil})()])
    assert [type(error) for error in processes.errors] == [NonFiniteError] * 3


def test_an_error_that_the_nan_causes_is_explained():
    class Spoil(Callback):
        def after_train_iter(self, runner):
            runner.model.module[0].bias.data.fill_(np.nan)

    runner = alone(spec(0.1, lambda: nn.Sequential(line(), nn.Sigmoid()), loss=nn.BCELoss))
    with pytest.raises(NonFiniteError, match=r"after step 1\.") as raised:
        fit(runner, Spoil(), data=(X, (Y > 0).astype("f4")))
    assert "between 0 and 1" in str(raised.value.__cause__)


def test_running_statistics_that_overflow_are_found():
    runner = alone(spec(0.0, lambda: nn.Sequential(nn.BatchNorm1d(3), line())))
    with pytest.raises(NonFiniteError, match=r"0\.running_var"):
        fit(runner, data=(X * 1e20, Y))


def test_a_model_may_hold_infinities_on_purpose():
    class Masked(nn.Linear):
        def __init__(self, *sizes):
            super().__init__(*sizes)
            self.forbidden = nn.Parameter(torch.tensor([0, -np.inf]))
            self.register_buffer("mask", torch.zeros(3))
            self.register_buffer("unset", torch.tensor(np.nan))

        def forward(self, x):
            self.mask[0] = -np.inf
            return super().forward(x * self.mask.exp()) * self.forbidden.softmax(0)[0]

    first, last = fit(alone(spec(0.05, partial(line, Masked))), epochs=2)
    assert last.overall["train_loss"] < first.overall["train_loss"]


def test_nan_in_the_rows_is_an_error_only_if_it_reaches_the_weights():
    class Fills(nn.Linear):
        def forward(self, x):
            return super().forward(x.nan_to_num())

    x = X.copy()
    x[9, 1] = np.nan
    (stats,) = fit(alone(spec(0.1, partial(line, Fills))), data=(x, Y))
    assert np.isfinite(stats.overall["train_loss"])
    with pytest.raises(NonFiniteError, match=r"after step 3\..*allow_nan=True"):
        fit(alone(spec(0.1)), data=(x, Y))


def test_steps_that_fp16_skips_are_normal():
    x = X.copy()
    x[9] = 1e6  # too large for fp16
    runner = alone(spec(0.01, step_options=StepOptions(precision="fp16")))
    (stats,) = fit(runner, data=(x, Y), resume_point=ResumePoint(snapshot_seconds=0))
    assert not np.isfinite(stats.overall["train_loss"])
    assert runner.scaler.get_scale() < 2**16
    assert (runner.model.weight < 1).all()

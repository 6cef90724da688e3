"""Weights and buffers that a forward pass changes end as in a plain loop, or the fit is refused."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from learn.errors import ArgumentError
from learn.pytorch.callbacks import Callback, CallbackList, MainCallback
from learn.pytorch.options import Options
from learn.pytorch.spec import TorchSpec
from learn.step_options import StepOptions
from tests.learn.pytorch.cases import parametrize_mostly_slow
from tests.learn.pytorch.reference import (
    SGD,
    assert_matches,
    assert_trains_as_plain_loop,
    plain_loop,
    plain_step,
)
from tests.learn.pytorch.single_worker import build
from tests.learn.pytorch.workers import feed, regression

# In batches of 5, the last has one row, so two of the three workers run a filler.
IDS = np.random.default_rng(0).integers(0, 40, size=(16, 2))
X, Y = regression(16)
SIGNALS = np.random.default_rng(0).normal(size=(16, 2, 4)).astype("f4")


def embedding():
    return nn.Sequential(nn.Embedding(50, 3, max_norm=0.5), nn.Flatten(), nn.Linear(6, 1))


def bag():
    return nn.Sequential(nn.EmbeddingBag(50, 3, max_norm=0.5, norm_type=1), nn.Linear(3, 1))


class Tied(nn.Module):
    """Its output depends on the rows that the other workers look up in the same step."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 3, max_norm=0.5)

    def forward(self, ids):
        return (self.table(ids).sum(1) @ self.table.weight.T).logsumexp(1, keepdim=True)


def instance_norm():
    norm = nn.InstanceNorm1d(2, affine=True, track_running_stats=True)
    return nn.Sequential(nn.Conv1d(2, 2, 1), norm, nn.Flatten(), nn.Linear(8, 1))


def spectral(norm=nn.utils.parametrizations.spectral_norm):
    return nn.Sequential(norm(nn.Linear(3, 4)), nn.Tanh(), nn.Linear(4, 1))


MODELS = {
    "Embedding": (embedding, IDS),
    "EmbeddingBag": (bag, IDS),
    "tied": (Tied, IDS),
    "InstanceNorm": (instance_norm, SIGNALS),
    "spectral norm": (lambda: spectral(), X),
    "older spectral norm": (lambda: spectral(nn.utils.spectral_norm), X),
}


def spec_of(model, **more):
    return {"model": model, "optimizer": SGD, "loss": nn.MSELoss, **more}


@parametrize_mostly_slow("name", MODELS, quick=[2, 3, 4])
def test_three_workers_end_as_a_plain_loop(processes, name):
    model, x = MODELS[name]
    expected = plain_loop(model, SGD, nn.MSELoss(), x, Y, 5, epochs=2)
    assert_matches(processes.fit(spec_of(model), (x, Y), 5, epochs=2), expected)


@parametrize_mostly_slow("name", ["tied", "InstanceNorm", "spectral norm"])
def test_accumulation_does_not_depend_on_the_workers(processes, name):
    model, x = MODELS[name]
    spec = spec_of(model, step_options=StepOptions(accumulate_steps=3))
    alone = processes.fit(spec, (x, Y), 6, workers=1)[0]
    assert_matches(processes.fit(spec, (x, Y), 6), alone.weights)


@parametrize_mostly_slow("name", ["tied", "InstanceNorm"])
def test_a_compiled_model_shares_its_updates(processes, name):
    model, x = MODELS[name]
    results = processes.fit(spec_of(lambda: torch.compile(model(), backend="aot_eager")), (x, Y), 5)
    assert_matches(results, plain_loop(model, SGD, nn.MSELoss(), x, Y, 5))


def test_a_fillers_rows_are_not_renormalised(processes):
    class OtherIds(MainCallback):
        def on_train_forward(self, runner):
            if runner.is_filler:
                runner.batch = [torch.full_like(runner.batch[0], 49), runner.batch[1]]
            super().on_train_forward(runner)

    assert_trains_as_plain_loop(
        processes, embedding, SGD, nn.MSELoss(), IDS, Y, callbacks=[OtherIds()]
    )


def test_a_callback_that_runs_the_model_on_one_rank_changes_the_table_on_all(processes):
    def look_up(model, step):
        model(torch.tensor([[40 + step, 3]]))

    class OnOneRank(Callback):
        def after_train_iter(self, runner):
            if runner.rank == 1:
                look_up(runner.model, runner.batch_idx)

    def step(model, optimizer, loss, number):
        plain_step(model, optimizer, loss, number)
        look_up(model, number)

    assert_trains_as_plain_loop(
        processes, Tied, SGD, nn.MSELoss(), IDS, Y, step=step, callbacks=[OnOneRank()]
    )


class OwnForward(MainCallback):
    def on_val_forward(self, runner):
        super().on_val_forward(runner)


@pytest.mark.parametrize(("model", "callbacks"), [(Tied, []), (embedding, [OwnForward()])])
def test_validation_renormalises_the_same_rows_on_all_workers(processes, model, callbacks):
    arguments = {"epochs": 2, "validation": (IDS[:7] + 10, Y[:7]), "callbacks": callbacks}
    alone = processes.fit(spec_of(model), (IDS, Y), 5, workers=1, **arguments)[0]
    results = processes.fit(spec_of(model), (IDS, Y), 5, **arguments)
    assert_matches(results, alone.weights)
    losses = ([x.overall["val_loss"] for x in result.stats] for result in (results[0], alone))
    assert next(losses) == pytest.approx(next(losses))


def test_evaluate_and_predict_leave_the_table_as_it_was():
    runner, options = build(TorchSpec(**spec_of(embedding))), Options(callbacks=CallbackList(None))
    before = runner.model[0].weight.clone()
    runner.evaluate(feed((IDS, Y), 5), options)
    with runner.predicting(options):
        runner.model(torch.tensor(IDS))
        assert not torch.equal(runner.model[0].weight, before)
    assert torch.equal(runner.model[0].weight, before)


def test_a_table_that_only_some_workers_use_is_refused(processes):
    class Sometimes(Tied):
        def forward(self, ids):
            is_used = torch.distributed.get_rank() == 0
            return super().forward(ids) if is_used else self.table.weight[ids[:, 0], :1]

    with pytest.raises(ArgumentError, match="did not run the same layers"):
        processes.fit(spec_of(Sometimes), (IDS, Y), 5)


class Average(nn.Linear):
    def __init__(self, decay=0.9, combines=False):
        super().__init__(3, 1)
        self.decay, self.combines = decay, combines
        self.register_buffer("mean", torch.ones(3))

    def forward(self, x):
        sums = torch.cat([x.sum(0), torch.tensor([len(x)])])
        if self.combines and torch.distributed.is_initialized():
            torch.distributed.all_reduce(sums)
        self.mean.lerp_(sums[:3] / sums[3], 1 - self.decay)
        return super().forward(x - self.mean)


def observed():
    return nn.Sequential(torch.ao.quantization.MinMaxObserver(), nn.Linear(3, 1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@parametrize_mostly_slow(
    ("model", "name"),
    [(Average, "model.mean"), (partial(Average, 0.99999), "model.mean"), (observed, "model.0.m")],
    quick=[1],
)
def test_a_buffer_that_follows_a_workers_own_rows_is_refused_after_one_step(processes, model, name):
    class OneStep(Callback):
        def before_train_iter(self, runner):
            assert not runner.global_step

    with pytest.raises(ArgumentError, match=f"The buffer {name}.* differs between the workers"):
        processes.fit(spec_of(model), (X, Y), 5, callbacks=[OneStep()])
    assert len(processes.errors) == 3


def test_the_remedies_for_a_diverging_buffer_work(processes):
    assert_trains_as_plain_loop(
        processes, partial(Average, combines=True), SGD, nn.MSELoss(), X[:15], Y[:15]
    )
    spec = spec_of(Average, step_options=StepOptions(sync_batch_norm=False))
    for result in processes.fit(spec, (X[:6], Y[:6]), 6):
        torch.testing.assert_close(result.weights["mean"], 0.9 + torch.tensor(X[:6:3]).mean(0) / 10)


def test_a_cache_that_grows_with_a_workers_inputs_is_left_alone(processes):
    class Cached(nn.Linear):
        def forward(self, x):
            self.register_buffer("ones", torch.ones(len(x), 1), persistent=False)
            return super().forward(x) * self.ones

    assert_trains_as_plain_loop(processes, partial(Cached, 3, 1), SGD, nn.MSELoss(), X[:15], Y[:15])


def test_a_small_drift_in_a_large_table_is_refused(processes):
    class Nudges(nn.Embedding):
        def forward(self, ids):
            self.weight.data[ids[0]] *= 0.999
            return super().forward(ids).sum(1)

    with pytest.raises(ArgumentError, match="drifted apart"):
        processes.fit(spec_of(partial(Nudges, 100_000, 1)), (IDS, Y), 5)
    assert len(processes.errors) == 3

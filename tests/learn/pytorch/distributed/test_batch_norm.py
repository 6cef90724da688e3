"""BatchNorm on three workers, against a plain torch loop."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from learn.errors import ArgumentError
from learn.pytorch.callbacks import Callback, MainCallback
from learn.step_options import StepOptions
from tests.learn.pytorch.cases import parametrize_mostly_slow
from tests.learn.pytorch.reference import (
    SGD,
    assert_matches,
    assert_trains_as_plain_loop,
    plain_loop,
)
from tests.learn.pytorch.workers import regression

MSE = nn.MSELoss()
UNSYNCED = StepOptions(sync_batch_norm=False)


def normalised(*, outputs=1, layer=nn.BatchNorm1d, **settings):
    return nn.Sequential(nn.Linear(3, 4), layer(4, **settings), nn.Tanh(), nn.Linear(4, outputs))


SPEC = {"model": normalised, "optimizer": SGD, "loss": MSE}


@pytest.mark.parametrize("loss", [MSE, nn.MSELoss(reduction="sum")])
@parametrize_mostly_slow("nodes", [(1, 1), (1, 1, 1), (1, 2, 2)], quick=[1])
def test_shares_of_several_rows_one_row_and_none(processes, loss, nodes):
    assert_trains_as_plain_loop(
        processes, normalised, SGD, loss, *regression(10), 4, nodes=nodes, workers=len(nodes)
    )


def test_a_share_whose_labels_are_all_ignored_still_counts_in_the_statistics(processes):
    x, y = regression(12)
    labels = (y[:, 0] > 0) * 1
    labels[1::3] = -100  # all of rank 1's
    assert_trains_as_plain_loop(
        processes,
        partial(normalised, outputs=2),
        SGD,
        nn.CrossEntropyLoss(),
        x,
        labels,
        batch_size=6,
    )


@parametrize_mostly_slow("model", [normalised, partial(nn.Linear, 3, 1)])
def test_batch_norm_in_a_loss_has_all_rows_already(processes, model):
    def correlation(output, y):
        return (nn.BatchNorm1d(1, affine=False)(output) - y).square().mean()

    assert_trains_as_plain_loop(processes, model, SGD, correlation, *regression(10), batch_size=4)


def test_torchs_own_synchronised_layer_works_on_cpus(processes):
    x, y = regression(10)
    results = processes.fit(
        {**SPEC, "model": partial(normalised, layer=nn.SyncBatchNorm)}, (x, y), 4
    )
    assert_matches(results, plain_loop(normalised, SGD, MSE, x, y, 4))


def test_a_layer_without_running_statistics_is_synchronised_in_validation(processes):
    model, (x, y) = partial(normalised, track_running_stats=False), regression(10)
    torch.manual_seed(0)
    plain = model().eval()
    outputs = torch.cat([plain(rows) for rows in torch.tensor(x).split(4)])
    loss = processes.evaluate({**SPEC, "model": model}, (x, y), 4)["val_loss"]
    assert loss == pytest.approx(MSE(outputs, torch.tensor(y)).item(), rel=1e-5)


def test_a_recomputed_forward_pass_is_synchronised_too(processes):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    assert_trains_as_plain_loop(
        processes, lambda: Checkpointed(*normalised()), SGD, MSE, *regression(10), batch_size=4
    )


@pytest.mark.slow
def test_a_compiled_model_is_synchronised(processes):
    class WarmUp(Callback):
        def before_train_epoch(self, runner):
            state = {name: value.clone() for name, value in runner.model.state_dict().items()}
            runner.model(torch.randn(2, 3))  # compiles a graph outside a step
            runner.model.load_state_dict(state)

    def model():
        (made := normalised()).compile(backend="aot_eager")
        return made

    x, y = regression(12)
    results = processes.fit({**SPEC, "model": model}, (x, y), 6, callbacks=[WarmUp()])
    assert_matches(results, plain_loop(normalised, SGD, MSE, x, y, 6))


def test_half_precision_stays_close(processes):
    x, y = regression(12)
    results = processes.fit({**SPEC, "step_options": StepOptions(precision="bf16")}, (x, y), 6)
    assert_matches(results, plain_loop(normalised, SGD, MSE, x, y, 6), tolerance=5e-3)


def test_a_callback_may_run_the_model_on_one_rank(processes):
    class Peek(Callback):
        def after_train_iter(self, runner):
            if runner.rank == 1:
                runner.put("records", runner.model(torch.randn(5, 3)).shape)

    model, (x, y) = partial(normalised, track_running_stats=False), regression(10)
    results = processes.fit({**SPEC, "model": model}, (x, y), 4, callbacks=[Peek()])
    assert results[1].records == (5, 1)
    assert_matches(results, plain_loop(model, SGD, MSE, x, y, 4))


def test_a_step_of_the_users_own_is_synchronised(processes):
    class Own(MainCallback):
        def on_iter_forward(self, runner):
            x, y = runner.batch
            runner.loss = (runner.model(x) - y).square().mean()

    assert_trains_as_plain_loop(
        processes, normalised, SGD, MSE, *regression(10), batch_size=4, callbacks=[Own()]
    )


class ByRank(nn.Module):
    def __init__(self, other):
        super().__init__()
        self.first, self.second = normalised(), other()

    def forward(self, x):
        return (self.second if torch.distributed.get_rank() == 1 else self.first)(x)


@parametrize_mostly_slow("other", [normalised, partial(nn.Linear, 3, 1)])
def test_workers_that_run_different_layers_are_refused(processes, other):
    spec = {**SPEC, "model": partial(ByRank, other)}
    with pytest.raises(ArgumentError, match=r"same BatchNorm layers.*sync_batch_norm=False"):
        processes.fit(spec, regression(12), 6)
    assert (
        processes.fit({**spec, "step_options": UNSYNCED}, regression(12), 6)[0].state["epoch"] == 1
    )


def scripted():
    return torch.jit._script.script(normalised())  # public only in older releases of torch


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_cannot_be_synchronised_is_refused(processes):
    class Penalty(MainCallback):
        def on_iter_forward(self, runner):
            x = runner.batch[0].requires_grad_()
            [slope] = torch.autograd.grad(runner.model(x).sum(), x, create_graph=True)
            runner.loss = slope.square().mean()

    with pytest.raises(ArgumentError, match=r"create_graph.*sync_batch_norm=False"):
        processes.fit(SPEC, regression(6), 6, callbacks=[Penalty()])
    with pytest.raises(ArgumentError, match=r"TorchScript.*sync_batch_norm=False"):
        processes.fit({**SPEC, "model": scripted}, regression(6), 6)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_is_evaluated_with_its_running_statistics(processes):
    x, y = regression(6)
    torch.manual_seed(0)
    expected = MSE(normalised().eval()(torch.tensor(x)), torch.tensor(y)).item()
    loss = processes.evaluate({**SPEC, "model": scripted}, (x, y), 6)["val_loss"]
    assert loss == pytest.approx(expected, rel=1e-5)


def test_unsynchronised_layers_keep_the_statistics_of_rank_0(processes):
    x, y = regression(6)
    spec = {**SPEC, "model": lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))}
    for result in processes.fit({**spec, "step_options": UNSYNCED}, (x, y), 6):
        torch.testing.assert_close(result.weights["0.running_mean"].numpy(), x[::3].mean(0) / 10)
    with pytest.raises(ArgumentError, match="at least twice the number of workers"):
        processes.fit({**spec, "step_options": UNSYNCED}, regression(9), 3)

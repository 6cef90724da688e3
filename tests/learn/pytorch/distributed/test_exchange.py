"""Three workers against a plain torch loop on the same batches."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from learn.errors import InputError
from learn.pytorch.callbacks import Callback, MainCallback
from tests.learn.pytorch.workers import regression

SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.1)
ADAM = partial(torch.optim.Adam, lr=0.05)


def plain_step(model, optimizer, loss, step):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def plain_loop(model, optimizer, criterion, x, y, batch_size, step=plain_step, epochs=1):
    torch.manual_seed(0)
    model = model()
    optimizer = optimizer(model.parameters())
    x, y = torch.tensor(x), torch.tensor(y)
    x = x.to(next(model.parameters()).dtype) if x.is_floating_point() else x
    for number, start in enumerate(list(range(0, len(x), batch_size)) * epochs):
        rows = slice(start, start + batch_size)
        step(model, optimizer, criterion(model(x[rows]), y[rows]), number)
    return model.state_dict()


def assert_matches(results, expected, tolerance=1e-5):
    torch.testing.assert_close(results[0].weights, expected, rtol=tolerance, atol=tolerance)
    for other in results[1:]:
        torch.testing.assert_close(other.weights, results[0].weights, rtol=0, atol=0)


def check(team, model, optimizer, criterion, x, y, batch_size=5, step=plain_step, **arguments):
    spec = {"model": model, "optimizer": optimizer, "loss": criterion}
    results = team.fit(spec, (x, y), batch_size, **arguments)
    assert_matches(results, plain_loop(model, optimizer, criterion, x, y, batch_size, step))


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


class Routed(nn.Module):
    """Uses `rare` for few rows, so that it has no gradient on some workers, and in some steps."""

    def __init__(self):
        super().__init__()
        self.common, self.rare, self.never = (nn.Linear(3, 1) for _ in range(3))
        self.frozen = nn.Linear(1, 1).requires_grad_(False)

    def forward(self, x):
        chosen = x[:, :1] > 1
        return self.frozen(self.common(x) + (self.rare(x) * chosen if chosen.any() else 0))


def test_unused_and_frozen_parameters(team):
    x, y = regression(16)
    x[:, 0] = 0
    x[6, 0] = 2
    check(team, Routed, SGD, nn.MSELoss(), x, y)


@pytest.mark.parametrize("optimizer", [torch.optim.SparseAdam, partial(torch.optim.SGD, lr=0.1)])
def test_sparse_gradients(team, optimizer):
    ids = np.random.default_rng(0).integers(0, 9, 16)
    model = partial(nn.Embedding, 20, 1, sparse=True)
    check(team, model, optimizer, nn.MSELoss(), ids, regression(16)[1])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 2, sparse=True)

    def forward(self, ids):
        rows = self.table(ids).sum(1, keepdim=True)
        return rows + (ids == 8)[:, None] * self.table.weight.sum() if 8 in ids else rows


def test_a_gradient_that_is_sparse_on_one_worker_and_dense_on_another(team):
    ids = np.array([0, 1, 2, 3, 4, 5, 8, 1, 1, 1, 2])
    check(team, Tied, partial(torch.optim.SGD, lr=0.01), nn.MSELoss(), ids, regression(11)[1])


class Recomputed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)

    def forward(self, x):
        return self.last(checkpoint(self.middle, self.first(x), use_reentrant=True))


def test_a_backward_pass_inside_another(team):
    check(team, Recomputed, SGD, nn.MSELoss(reduction="sum"), *regression(11))


def test_a_model_in_doubles(team):
    x, y = regression(11)
    check(team, lambda: mlp().double(), ADAM, nn.MSELoss(), x.astype("f8") / 3, y.astype("f8"))


def test_a_model_in_bfloat16(team):
    x, y = regression(11)
    spec = {"model": lambda: mlp().bfloat16(), "optimizer": SGD, "loss": nn.MSELoss}
    expected = plain_loop(spec["model"], SGD, lambda o, t: nn.MSELoss()(o, t.bfloat16()), x, y, 5)
    assert_matches(team.fit(spec, (x, y), 5), expected, tolerance=0.02)


def test_ignored_targets_in_sequences(team):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(11, 2, 6)).astype("f4"), random.integers(0, 3, (11, 6))
    y[random.random(y.shape) < 0.5] = -100
    y[:, 0] = np.arange(11) % 3
    y[1] = y[4] = -100  # all that rank 1 has in the first step
    loss = nn.CrossEntropyLoss(torch.tensor([0.5, 1.0, 4.0]), label_smoothing=0.1)
    check(team, partial(nn.Conv1d, 2, 3, 1), SGD, loss, x, y)


def test_clipping_sees_the_global_gradient(team):
    def clipped(model, optimizer, loss, step):
        optimizer.zero_grad()
        loss.backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01
        optimizer.step()

    class Clip(MainCallback):
        def on_iter_backward(self, runner):
            clipped(runner.model, runner.optimizer, runner.loss, None)

    check(team, mlp, SGD, nn.MSELoss(), *regression(11), step=clipped, callbacks=[Clip()])


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_gradients_accumulate_over_steps(team, reduction):
    def every_second(model, optimizer, loss, step):
        loss.backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    class Accumulate(MainCallback):
        def on_iter_backward(self, runner):
            every_second(runner.model, runner.optimizer, runner.loss, runner.global_step)

    loss = nn.MSELoss(reduction=reduction)
    check(team, mlp, SGD, loss, *regression(16), step=every_second, callbacks=[Accumulate()])


def test_two_models_with_an_optimizer_each(team):
    def duel(models, optimizers, x, y):
        maker, judge = models
        for optimizer, loss in (
            (optimizers[1], lambda: (judge(maker(x).detach()) - judge(y)).tanh().mean()),
            (optimizers[0], lambda: -judge(maker(x)).mean()),
        ):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()

    class Duel(MainCallback):
        def on_train_forward(self, runner):
            pass

        def on_iter_backward(self, runner):
            duel(runner.models, runner.optimizers, *runner.batch)

    def make_models():
        return [mlp(), nn.Linear(1, 1)]

    def make_optimizers(models):
        return [SGD(model.parameters()) for model in models]

    x, y = regression(11)
    spec = {"model": make_models, "optimizer": make_optimizers}
    results = team.fit(spec, (x, y), 5, callbacks=[Duel()])
    torch.manual_seed(0)
    models = make_models()
    optimizers = make_optimizers(models)
    for batch in zip(torch.tensor(x).split(5), torch.tensor(y).split(5), strict=True):
        duel(models, optimizers, *batch)
    torch.testing.assert_close(results[2].state["models"], [m.state_dict() for m in models])


def test_a_layer_thawed_in_the_middle_of_an_epoch(team):
    def model():
        made = mlp()
        made[0].requires_grad_(False)
        return made

    def thawing(model, optimizer, loss, step):
        plain_step(model, optimizer, loss, step)
        model.requires_grad_(True)

    class Thaw(Callback):
        def after_train_iter(self, runner):
            runner.model.requires_grad_(True)

    check(team, model, SGD, nn.MSELoss(), *regression(16), step=thawing, callbacks=[Thaw()])


def test_lazy_layers_and_unseeded_creators_start_alike(team):
    def unseeded():
        model = nn.Linear(3, 1)
        model.bias.data += np.random.default_rng().normal()
        return model

    spec = {"model": unseeded, "optimizer": SGD, "loss": nn.MSELoss}
    results = team.fit(spec, regression(11), 5)
    assert_matches(results, results[0].weights)
    spec["model"] = partial(nn.LazyLinear, 1)
    alone = team.fit(spec, regression(11), 5, workers=1)
    assert_matches(team.fit(spec, regression(11), 5), alone[0].weights)


def test_a_worker_that_skips_backward_is_an_error_and_not_a_drift(team):
    class Skip(MainCallback):
        def on_iter_backward(self, runner):
            if (runner.rank, runner.global_step) != (1, 0):
                super().on_iter_backward(runner)

    spec = {"model": mlp, "optimizer": SGD, "loss": nn.MSELoss}
    with pytest.raises(InputError, match="out of step"):
        team.fit(spec, regression(16), 5, callbacks=[Skip()])


def test_a_batch_of_ignored_targets_is_still_a_step(team):
    y = np.arange(16) % 2
    y[5:10] = -100
    check(team, partial(nn.Linear, 3, 2), ADAM, nn.CrossEntropyLoss(), regression(16)[0], y)


@pytest.mark.parametrize("nodes", [(1, 1, 1), (1, 1, 2), (1, 2, 2), (1, 2, 3)], ids=str)
@pytest.mark.parametrize("width", [3, 800_000], ids=["small", "larger than a slot"])
def test_any_spread_over_nodes_gives_the_plain_answer(team, nodes, width):
    x, y = regression(11, width=width)
    check(team, partial(nn.Linear, width, 1), SGD, nn.MSELoss(), x / width**0.5, y, nodes=nodes)


@pytest.mark.parametrize("failing", [0, 1, 2])
def test_a_worker_that_leaves_frees_its_own_node_and_the_other(team, failing):
    class Leave(Callback):
        def before_train_iter(self, runner):
            if (runner.rank, runner.global_step) == (failing, 1):
                raise KeyError("gone")

    spec = {"model": mlp, "optimizer": SGD, "loss": nn.MSELoss}
    with pytest.raises(KeyError, match="gone"):
        team.fit(spec, regression(16), 5, nodes=(1, 1, 2), callbacks=[Leave()])
    assert [getattr(error, "caused_by_peer", False) for error in team.errors].count(True) == 2

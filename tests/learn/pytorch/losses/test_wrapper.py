"""LossWrapper adapts the labels to a loss, and applies the rows' weights."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from learn.errors import ArgumentError, DataError
from learn.pytorch.losses.step_info import StepInfo
from learn.pytorch.losses.wrapper import LossWrapper

OUT = torch.tensor([[0.2], [0.7], [0.9]])
Y = torch.tensor([0, 1, 1])
SCORES = torch.tensor([[0.2, 1.0], [0.7, -1.0], [0.9, 0.0]])
MSE = ((OUT[:, 0] - Y) ** 2).mean()


def call(loss, output, target, weights=None):
    objective = LossWrapper(loss)
    objective.step_info = StepInfo(len(target), weights)
    with warnings.catch_warnings(action="error"):
        first, second = objective(output, target), objective(output, target)
    assert first == second
    return first


@pytest.mark.parametrize("target", [Y, Y[:, None], Y.double(), Y.bool()[:, None]])
@pytest.mark.parametrize(
    "loss",
    [
        nn.MSELoss(),
        nn.MSELoss(reduction="none"),
        F.mse_loss,
        lambda o, t: ((o - t) ** 2).mean(),
        lambda o, t: F.mse_loss(o.squeeze(1), t * 1.0),
        lambda o, t: (o[:, 0] - t).square(),
    ],
)
def test_labels_never_broadcast_against_the_output(loss, target):
    assert call(loss, OUT, target).item() == pytest.approx(MSE.item())


@pytest.mark.parametrize("target", [Y, Y[:, None], Y.float(), Y.float()[:, None]])
@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), lambda o, t: F.cross_entropy(o, t)])
def test_class_labels_become_integers(loss, target):
    assert call(loss, SCORES, target) == F.cross_entropy(SCORES, Y)


def test_a_loss_that_works_as_it_is_gets_the_labels_as_they_are():
    def ranking(output, target):
        return ((output - output.T) * (target[:, None] - target[None, :])).mean()

    assert call(ranking, OUT, Y) == ranking(OUT, Y)


@pytest.mark.parametrize(
    "loss",
    [
        lambda o, t: (o - t.flatten()).mean(),
        lambda o, t: F.mse_loss(o.flatten(), t.reshape(-1, 1).float()),
        lambda o, t: ((o.flatten() - t.flatten()) ** 2 / o.exp()).mean(),
    ],
)
def test_a_loss_that_broadcasts_whatever_it_gets_is_refused(loss):
    with pytest.raises(ArgumentError, match=r"broadcast to \(rows, rows\)"):
        call(loss, OUT, Y)


@pytest.mark.parametrize(
    "loss",
    [
        lambda o, t: (o.flatten()[:, None] - t.flatten()[None, :]).abs().mean(),
        lambda o, t: (t.flatten().float() @ o).sum(),
    ],
)
def test_pairs_that_are_spelt_out_and_products_are_not_refused(loss):
    assert call(loss, OUT, Y) == loss(OUT, Y)


def test_the_users_own_error_is_the_one_raised():
    def broken(output, target):
        raise KeyError(target.shape)

    with pytest.raises(KeyError, match=r"\[3\]"):
        call(broken, OUT, Y)


@pytest.mark.parametrize(
    ("loss", "output", "target", "message"),
    [
        (nn.MSELoss(), SCORES, Y, r"shape \(3, 2\) and the labels \(3,\)"),
        (nn.CrossEntropyLoss(), SCORES, Y + 0.5, "one of them is 0.5"),
        (nn.CrossEntropyLoss(), OUT, Y, "use nn.BCEWithLogitsLoss"),
        (nn.MSELoss(), {"a": OUT}, Y, "got a dict"),
    ],
)
def test_labels_that_do_not_fit_the_loss_are_refused(loss, output, target, message):
    with pytest.raises(DataError, match=message):
        call(loss, output, target)


def test_row_weights_multiply_each_rows_loss():
    weights, each = torch.tensor([0.0, 1.0, 5.0]), (SCORES - 1) ** 2
    ones = torch.ones(3, 2)
    assert call(nn.MSELoss(), SCORES, ones, weights) == (weights * each.mean(1)).sum() / 3
    assert call(nn.MSELoss(reduction="sum"), SCORES, ones, weights) == (weights * each.sum(1)).sum()
    assert call(lambda o, t: (o - t) ** 2, SCORES, ones, weights) == (weights * each.mean(1)).mean()
    with pytest.raises(ArgumentError, match="needs a loss for each row"):
        call(lambda o, t: (o - t).mean(), SCORES, ones, weights)


def test_the_wrapper_passes_attributes_through_to_the_loss():
    loss = nn.CrossEntropyLoss()
    objective = LossWrapper(loss)
    objective.label_smoothing = 0.5
    assert (loss.label_smoothing, objective.ignore_index) == (0.5, -100)


@pytest.mark.parametrize(
    ("loss", "outputs", "count"),
    [
        (lambda o, t: ((o["p"] - t) ** 2).mean(), [{"p": OUT}], 1),
        (lambda mean, spread, t: ((mean - t) ** 2).mean(), [OUT, SCORES], 1),
        (
            lambda a, b, t, u: (((a - t) ** 2).mean() + ((b[:, 0] - u) ** 2).mean()) / 2,
            [OUT] * 2,
            2,
        ),
    ],
)
def test_several_outputs_and_labels_do_not_broadcast(loss, outputs, count):
    objective = LossWrapper(loss)
    objective.step_info.label_count = count
    for _ in range(2):
        assert objective(*outputs, *[Y] * count).item() == pytest.approx(MSE.item())


def test_labels_may_be_compared_with_each_other_in_pairs():
    def ranking(output, target):
        return (F.softplus(output.T - output) * (target.view(-1, 1) > target)).mean()

    assert call(ranking, OUT, Y) == ranking(OUT, Y) > 0


def test_a_last_row_whose_axis_the_model_squeezed_away():
    objective = LossWrapper(lambda o, t: F.binary_cross_entropy(o, t))
    objective(OUT[:, 0], Y.float())
    assert objective(OUT[1, 0], Y[1:2].float()) == -OUT[1, 0].log()


def test_a_partial_of_a_stock_function_is_recognised():
    objective = LossWrapper(partial(F.cross_entropy, reduction="sum"))
    assert objective(SCORES, Y) == F.cross_entropy(SCORES, Y, reduction="sum")
    assert objective.step_info.is_sum

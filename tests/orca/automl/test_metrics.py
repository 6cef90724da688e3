import math

import numpy as np
import pytest
from sklearn import metrics

from orca.automl._metrics import FORMULAS, Scorer
from orca.automl._objective import Goal
from orca.errors import ArgumentError, DataError

TRUE, PREDICTED = np.array([1.0, 2, 4, 10]), np.array([2.0, 2, 1, 6])
# The errors are -1, 0, 3 and 4.
EXPECTED = {
    "me": 1.5,
    "mae": metrics.mean_absolute_error(TRUE, PREDICTED),
    "mse": metrics.mean_squared_error(TRUE, PREDICTED),
    "rmse": metrics.root_mean_squared_error(TRUE, PREDICTED),
    "msle": metrics.mean_squared_log_error(TRUE, PREDICTED),
    "mpe": (-100 + 0 + 75 + 40) / 4,
    "mape": 100 * metrics.mean_absolute_percentage_error(TRUE, PREDICTED),
    "mspe": (100 + 0 + 56.25 + 16) / 4,
    "smape": (100 / 3 + 0 + 60 + 25) / 4,
    "mdape": (40 + 75) / 2,
    "smdape": (25 + 100 / 3) / 2,
    "r2": metrics.r2_score(TRUE, PREDICTED),
}


def goal(metric, mode=None, threshold=None, compiled=False):
    return Goal.of(metric, mode, threshold, 5, compiled=compiled)


@pytest.mark.parametrize("name", sorted(FORMULAS.keys() - {"accuracy"}))
def test_a_named_metric_is_of_all_batches_as_one(name):
    batches = [(TRUE[:3], PREDICTED[:3, None]), (TRUE[3:], PREDICTED[3:, None])]
    assert Scorer(name)(batches) == pytest.approx(EXPECTED[name])
    assert goal(name).mode == ("max" if name == "r2" else "min")


def test_r2_is_the_mean_over_outputs_also_with_a_constant_one():
    true, predicted = np.c_[TRUE, np.ones(4)], np.c_[PREDICTED, np.ones(4)]
    assert Scorer("r2")([(true, predicted)]) == pytest.approx(metrics.r2_score(true, predicted))


@pytest.mark.parametrize(
    ("true", "predicted"),
    [
        ([1, 0, 1], [[0.9], [0.2], [0.4]]),
        ([1, 0, 2], [[0, 5, 1], [3, 1, 1], [4, 0, 1]]),
        ([[1], [0], [2]], [[0, 5, 1], [3, 1, 1], [4, 0, 1]]),
        ([[0, 1], [1, 0], [0, 1]], [[-3, -1], [5, 1], [2, 1]]),
    ],
)
def test_accuracy_of_each_form_of_label(true, predicted):
    assert Scorer("accuracy")([(np.array(true), np.array(predicted))]) == pytest.approx(2 / 3)


def test_accuracy_never_cuts_logits_at_a_half():
    batches = [(np.array([1, 0, 1]), np.array([0.2, -1, 3]))]
    assert Scorer("accuracy")(batches, from_logits=True) == 1
    with pytest.raises(DataError, match="may be logits"):
        Scorer("accuracy")(batches)


def test_a_last_row_that_the_model_has_squeezed_keeps_its_place():
    batches = [(TRUE[:3], PREDICTED[:3]), (TRUE[3:], np.array(PREDICTED[3]))]
    assert Scorer("me")(batches) == 1.5


def test_a_function_gets_several_outputs_as_they_are_nested():
    batches = [([TRUE[at], -TRUE[at]], {"p": PREDICTED[at]}) for at in (slice(3), slice(3, 4))]
    assert Scorer(lambda true, predicted: np.mean(-true[1] - predicted["p"]))(batches) == 1.5
    with pytest.raises(DataError, match="one output and one label"):
        Scorer("mse")(batches)


def test_what_cannot_be_scored_is_explained():
    with pytest.raises(DataError, match=r"shape \(4,\) with outputs of the shape \(4, 4\)"):
        Scorer("mse")([(TRUE, np.eye(4))])
    with pytest.raises(ArgumentError, match="one number"):
        Scorer(np.subtract)([(TRUE, PREDICTED)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("rsme",), "Did you mean 'rmse'"),
        (("auc", None, None, True), "compiled with, pass metric_mode="),
        (("auc", "max"), "must be one of"),
        ((lambda true, predicted: 0,), "needs metric_mode"),
        ((lambda true: 0, "min"), r"\(y_true, y_pred\)"),
        (("mse", "lowest"), "metric_mode must be"),
        (("mse", None, "0.1"), "metric_threshold must be a number"),
    ],
)
def test_a_wrong_goal_is_refused(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        goal(*arguments)


def test_a_trial_is_done_at_its_threshold_or_its_last_epoch():
    def is_done(aim, epoch, score):
        return aim.judged({"epoch": epoch, "val_orca_score": score})["done"]

    low, high = goal("mse", None, 1), goal("r2", None, 0.5)
    assert [is_done(low, 1, score) for score in (2, 1, 0, math.nan)] == [False, True, True, False]
    assert [is_done(high, 1, score) for score in (0, 1)] == [False, True]
    assert [is_done(goal("mse"), epoch, 0) for epoch in (4, 5)] == [False, True]


def test_a_compiled_metric_is_read_from_the_statistics():
    aim = goal("auc", "max", compiled=True)
    assert aim.judged({"epoch": 1, "auc": 0.9, "val_auc": 0.7})["auc"] == 0.7
    with pytest.raises(ArgumentError, match=r"not compiled with the metric 'auc'. It has \['loss'"):
        aim.judged({"epoch": 1, "val_loss": 0.7})


@pytest.mark.parametrize(
    ("asked", "reported"),
    [
        ("output_acc", "output_accuracy"),
        ("val_output_acc", "output_accuracy"),
        ("acc", "accuracy"),
        ("output_accuracy", "output_acc"),
        ("my_price_mae", "my_price_mean_absolute_error"),
        ("mean_squared_error", "MSE"),
    ],
)
def test_a_compiled_metric_is_found_under_its_short_or_its_long_name(asked, reported):
    aim, name = goal(asked, "max", compiled=True), asked.removeprefix("val_")
    others = {"epoch": 1, reported: 0.9, "val_other_accuracy": 0.1}
    assert aim.judged(others | {f"val_{reported}": 0.7})[name] == 0.7
    assert aim.judged(others | {f"val_{reported}": 0.7, f"val_{name}": 0.6})[name] == 0.6
    with pytest.raises(ArgumentError, match="not compiled with"):
        aim.judged(others)

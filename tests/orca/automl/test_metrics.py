"""Tests the metrics that a search knows by name, against scikit-learn and worked examples."""

import numpy as np
import pytest
from sklearn import metrics

from orca.automl._metrics import FORMULAS, MetricScorer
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


@pytest.mark.parametrize("name", sorted(FORMULAS.keys() - {"accuracy"}))
def test_a_named_metric_is_computed_over_all_batches_together(name):
    batches = [(TRUE[:3], PREDICTED[:3, None]), (TRUE[3:], PREDICTED[3:, None])]
    assert MetricScorer(name)(batches) == pytest.approx(EXPECTED[name])


def test_r2_is_the_mean_over_outputs_also_with_a_constant_one():
    true, predicted = np.c_[TRUE, np.ones(4)], np.c_[PREDICTED, np.ones(4)]
    assert MetricScorer("r2")([(true, predicted)]) == pytest.approx(
        metrics.r2_score(true, predicted)
    )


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
    assert MetricScorer("accuracy")([(np.array(true), np.array(predicted))]) == pytest.approx(2 / 3)


def test_accuracy_never_cuts_logits_at_a_half():
    batches = [(np.array([1, 0, 1]), np.array([0.2, -1, 3]))]
    assert MetricScorer("accuracy")(batches, from_logits=True) == 1
    with pytest.raises(DataError, match="may be logits"):
        MetricScorer("accuracy")(batches)


def test_a_last_row_that_the_model_has_squeezed_keeps_its_place():
    batches = [(TRUE[:3], PREDICTED[:3]), (TRUE[3:], np.array(PREDICTED[3]))]
    assert MetricScorer("me")(batches) == 1.5


def test_a_function_gets_several_outputs_as_they_are_nested():
    batches = [([TRUE[at], -TRUE[at]], {"p": PREDICTED[at]}) for at in (slice(3), slice(3, 4))]
    assert MetricScorer(lambda true, predicted: np.mean(-true[1] - predicted["p"]))(batches) == 1.5
    with pytest.raises(DataError, match="one output and one label"):
        MetricScorer("mse")(batches)


def test_what_cannot_be_scored_is_explained():
    with pytest.raises(DataError, match=r"shape \(4,\) with outputs of the shape \(4, 4\)"):
        MetricScorer("mse")([(TRUE, np.eye(4))])
    with pytest.raises(ArgumentError, match="one number"):
        MetricScorer(np.subtract)([(TRUE, PREDICTED)])

"""Tests the columns that a stage computes from a model's outputs. They need no Spark session."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from orca.errors import ArgumentError, DataError
from orca.ml._prediction_columns import PredictionColumns, flatten_outputs

Z = np.array([[2.0, -1.0, 0.5], [-800.0, 900.0, 0.0], [0.1, 0.3, 0.4]])


def columns_of(output_type, scores, **given):
    names = {"prediction": "p", "raw": "raw", "probability": "prob", "threshold": 0.5, **given}
    return PredictionColumns(output_type=output_type, **names).compute(flatten_outputs(scores))


def test_one_logit_is_two_classes():
    columns = columns_of("multilabel logits", Z[:, :1], threshold=0.6)
    np.testing.assert_allclose(columns["raw"], np.c_[-Z[:, 0], Z[:, 0]])
    np.testing.assert_allclose(columns["prob"], expit(columns["raw"]))
    assert columns["p"].tolist() == [1, 0, 0]


def test_two_logits_are_ranked_by_their_difference():
    columns = columns_of("logits", Z[:, :2])
    np.testing.assert_allclose(columns["raw"][:, 1], Z[:, 1] - Z[:, 0])
    np.testing.assert_allclose(columns["prob"], softmax(Z[:, :2], axis=1))
    assert columns["p"].tolist() == [0, 1, 1]


def test_several_classes_and_several_labels():
    probs = softmax(Z, axis=1)
    for columns in (columns_of("logits", Z), columns_of("probabilities", probs)):
        np.testing.assert_allclose(columns["prob"], probs)
        assert columns["p"].tolist() == [0, 1, 2]
    for columns in (
        columns_of("multilabel logits", Z),
        columns_of("multilabel probabilities", expit(Z)),
    ):
        np.testing.assert_allclose(columns["prob"], expit(Z))
        np.testing.assert_array_equal(columns["p"], Z > 0)
    assert columns_of("probabilities", np.array([0.25]))["prob"].tolist() == [[0.75, 0.25]]


def test_a_nan_output_is_no_class():
    scores = np.array([[np.nan, 1, 2], [3, 1, 2]])
    np.testing.assert_array_equal(columns_of("logits", scores)["p"], [np.nan, 0])
    np.testing.assert_array_equal(columns_of("logits", scores[:, :1])["p"], [np.nan, 1])
    np.testing.assert_array_equal(columns_of("multilabel logits", scores)["p"][0], [np.nan, 1, 1])


def test_columns_are_named_and_left_out():
    assert columns_of("values", Z[:, :1])["p"].shape == (3,)
    assert list(columns_of("values", [Z, Z])) == ["p_0", "p_1"]
    assert list(columns_of("values", {"a": Z, "b": Z})) == ["p_a", "p_b"]
    assert list(columns_of("logits", {"a": Z}, raw="", probability="")) == ["p"]
    assert columns_of("logits", Z[:0])["prob"].shape == (0, 3)
    with pytest.raises(ArgumentError, match=r"needs one output.*float64\[3\], float64\[3\]"):
        columns_of("logits", [Z, Z])
    with pytest.raises(ArgumentError, match="must differ"):
        columns_of("logits", Z, raw="P")


def test_output_chooses_what_the_prediction_holds():
    def predicted(output_type, scores, output, *class_names, **given):
        return columns_of(output_type, scores, output=output, class_names=class_names, **given)["p"]

    np.testing.assert_allclose(predicted("logits", Z, "probability"), softmax(Z, axis=1))
    np.testing.assert_allclose(predicted("logits", Z[:, :1], "probability"), expit(Z[:, 0]))
    assert predicted("logits", Z, "class").tolist() == [0, 1, 2]
    with_nan = np.r_[Z, [[np.nan, 0, 0]]]
    assert predicted("logits", with_nan, "class", "abc").tolist() == ["a", "b", "c", None]
    assert predicted("logits", Z[:, :1], "class", "ny", threshold=0.6).tolist() == ["y", "n", "n"]
    both = predicted("multilabel logits", Z[:, :2], "class", "ny", "NY")
    assert both.tolist() == [["y", "N"], ["n", "Y"], ["y", "Y"]]
    with pytest.raises(DataError, match="3 classes, but the labels have 2"):
        predicted("logits", Z, "class", "ny")
    with pytest.raises(ArgumentError, match="is for a classifier"):
        predicted("values", Z, "class")

"""Converts scores by given rules. The expected values come from SciPy."""

import numpy as np
import pytest
from scipy import special

from learn.errors import ArgumentError, DataError
from learn.prediction import outputs
from learn.prediction.outputs import Ragged
from learn.prediction.scores import Conversion, ScoreRule, with_class_axis, with_class_names

BINARY = ScoreRule(scores="logits")
CLASSES = ScoreRule(scores="logits", exclusive=True)
SCORES = np.random.default_rng(0).normal(size=(4, 5, 3)).astype(np.float32)


def convert(kind, scores, *rules):
    return Conversion(kind, rules)(scores)


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_one_logit_gives_one_number(shape):
    logits = np.reshape([-800.0, 0.2, 20], shape).astype(np.float32)
    expected = special.expit(logits.ravel().astype(float))
    np.testing.assert_allclose(convert("probability", logits, BINARY), expected, rtol=1e-12)
    assert convert("class", logits, BINARY).tolist() == [0, 1, 1]
    cut_at_a_half = convert("class", logits, ScoreRule(scores="probabilities"))
    assert cut_at_a_half.tolist() == [0, 0, 1]


def test_several_labels_are_independent_and_classes_are_not():
    logits = SCORES[:, 0].astype(float)
    np.testing.assert_allclose(convert("probability", logits, BINARY), special.expit(logits))
    np.testing.assert_array_equal(convert("class", logits, BINARY), logits > 0)
    np.testing.assert_allclose(convert("probability", logits, CLASSES), special.softmax(logits, 1))
    np.testing.assert_array_equal(convert("class", logits, CLASSES), logits.argmax(1))


@pytest.mark.parametrize(
    ("axis", "label_shape", "expected"),
    [(1, (None,), 1), (1, (5,), 2), (None, (5, 1), 2), (None, (3,), 1), (-1, (5, 3), 2)],
)
def test_the_labels_show_which_axis_has_the_classes(axis, label_shape, expected):
    rule = ScoreRule(scores="logits", exclusive=True, axis=axis)
    rule = with_class_axis(rule, SCORES.shape[1:], label_shape)
    np.testing.assert_array_equal(convert("class", SCORES, rule), SCORES.argmax(expected))


def test_an_axis_is_not_guessed():
    with pytest.raises(ArgumentError, match="which axis"):
        convert("class", SCORES, ScoreRule(scores="logits", exclusive=True, axis=None))


def test_tokens_keep_their_own_lengths():
    rows = [SCORES[0], SCORES[1, :1], SCORES[2, :0]]
    rule = ScoreRule(scores="logits", exclusive=True, axis=1)
    tags = convert("class", Ragged.of(rows, (None, 3), SCORES.dtype), rule)
    assert (tags.row_shape, tags.dtype) == ((None,), np.int64)
    assert [row.tolist() for row in tags.rows] == [row.argmax(1).tolist() for row in rows]
    for shape, columns in (((None,), 0), ((None, 1), slice(1))):
        scores = Ragged.of((row[:, columns] for row in rows), shape, SCORES.dtype)
        flags = convert("class", scores, BINARY)
        assert flags.row_shape == (None,)
        assert [row.tolist() for row in flags.rows] == [(row[:, 0] > 0).tolist() for row in rows]


def test_each_output_has_its_own_rule_and_its_own_labels():
    rules = [
        ScoreRule(name="kind", scores="logits", exclusive=True),
        ScoreRule(name="price", scores="values"),
        ScoreRule(name="sold", scores="logits"),
    ]
    classes = {"k": ["a", "b", "c"], "s": ["no", "yes"]}
    output = {"sold": np.array([2.0]), "price": np.array([7.5]), "kind": np.array([[0.0, 0, 1]])}
    for label_cols in (["k", "p", "s"], {"sold": "s", "kind": "k", "price": "p"}):
        result = convert("class", output, *with_class_names(rules, label_cols, classes))
        expected = [("sold", ["yes"]), ("price", [7.5]), ("kind", ["c"])]
        assert list(outputs.map_arrays(np.ndarray.tolist, result).items()) == expected


def test_two_text_labels_of_one_output():
    rules = with_class_names([BINARY], ["a", "b"], {"a": ["no", "yes"], "b": ["off", "on"]})
    assert convert("class", np.array([[1.0, -1]]), *rules).tolist() == [["yes", "off"]]


def test_what_has_no_class_is_refused():
    with pytest.raises(DataError, match="NaN"):
        convert("class", np.array([[0.0, np.nan]]), CLASSES)
    with pytest.raises(DataError, match="3 classes, and the labels had 2"):
        convert("class", SCORES[:, 0], *with_class_names([CLASSES], ["y"], {"y": ["a", "b"]}))
    with pytest.raises(DataError, match=r"takes probabilities.*returned 2\.5"):
        convert("probability", np.array([0.5, 2.5]), ScoreRule(scores="probabilities"))
    with pytest.raises(ArgumentError, match="2 outputs"):
        convert("class", [SCORES, SCORES], CLASSES)
    with pytest.raises(ArgumentError, match="returns int64"):
        convert("class", np.array([1, 2]), CLASSES)

"""Columns reach a model's inputs and outputs in the right shape and type, or are refused."""

import keras as keras_3
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from learn.errors import ArgumentError, DataError
from learn.tf2.options import Options
from tests.learn.tf2.libraries import creator, quick_on
from tests.learn.tf2.models import mlp
from tests.learn.tf2.workers import feed, first_batch, local_runner

FRAME = pd.DataFrame(
    {"a": [5.0, 7.0], "b": [1.0, 9.0], "c": [0.5, 0.25], "n": [1, 2**40], "text": ["", "żółć 漢"]}
)


def predict(make, keras, features):
    runner = local_runner(creator(make, keras))
    with runner.predicting(Options()) as function:
        return function(first_batch(runner, FRAME, feature_cols=features), 2)


def loss(make, keras, features, labels):
    data = feed(FRAME, 8, feature_cols=features, label_cols=labels)
    return local_runner(creator(make, keras)).evaluate(data, Options())["loss"]


def difference(keras, nest=list):
    a, b = keras.Input((1,), name="a"), keras.Input((1,), name="b")
    return keras.Model(nest({"a": a, "b": b}.items() if nest is dict else [a, b]), a - b)


@pytest.mark.parametrize(
    ("nest", "features", "expected"),
    [
        (list, ["c", "a"], [-4.5, -6.75]),
        (list, ["b", "a"], [4, -2]),
        (dict, ["b", "a"], [4, -2]),
        (dict, {"b": "a", "a": "c"}, [-4.5, -6.75]),
    ],
    ids=["by place", "by name", "dict by name", "renamed"],
)
def test_columns_find_their_inputs(keras, nest, features, expected):
    assert predict(lambda k: difference(k, nest), keras, features)[:, 0].tolist() == expected


def test_inputs_in_a_dict_are_never_matched_by_place(keras):
    with pytest.raises(DataError, match=r"inputs \['a', 'b'\], but was given \['c', 'a'\]"):
        predict(lambda k: difference(k, dict), keras, ["c", "a"])


def test_a_subclassed_model_gets_a_tuple_or_the_dict_that_was_asked_for(keras):
    def make(keras):
        class Net(keras.Model):
            def call(self, x):
                return x["pair"][:, 0] * x["one"] if isinstance(x, dict) else x[0] - x[1]

        return Net()

    assert predict(make, keras, ["a", "b"]).tolist() == [4, -2]
    assert predict(make, keras, {"pair": ["a", "b"], "one": "c"}).tolist() == [2.5, 1.75]


def test_labels_find_their_outputs_by_name(keras):
    def make(keras):
        x = keras.Input((1,))
        outputs = [keras.layers.Rescaling(s, name=n) for s, n in ((1.0, "a"), (2.0, "b"))]
        model = keras.Model(x, [layer(x) for layer in outputs])
        model.compile("sgd", {"a": "mae", "b": "mse"})
        return model

    expected = np.abs(FRAME.c - FRAME.a).mean() + ((2 * FRAME.c - FRAME.b) ** 2).mean()
    assert loss(make, keras, ["c"], ["b", "a"]) == pytest.approx(expected)


@quick_on("tf_keras")
def test_an_output_with_no_loss_needs_no_label(keras):
    def make(keras):
        x = keras.Input((1,))
        model = keras.Model(x, {"extra": x * 3, "scored": x * 2})
        model.compile("sgd", {"scored": "mae"})
        return model

    expected = np.abs(2 * FRAME.c - FRAME.a).mean()
    assert loss(make, keras, ["c"], ["a"]) == pytest.approx(expected)


@quick_on("keras")
def test_a_label_never_broadcasts_against_the_output(keras):
    def make(keras):
        model = keras.Sequential([keras.layers.Identity()])
        model.compile("sgd", lambda y, output: (y - output) ** 2)
        return model

    assert loss(make, keras, ["c"], ["a"]) == pytest.approx(((FRAME.a - FRAME.c) ** 2).mean())


def test_text_reaches_a_lookup_layer_unchanged(keras):
    def make(keras):
        lookup = keras.layers.StringLookup(vocabulary=["żółć 漢", ""])
        return keras.Sequential([keras.Input((1,), dtype="string"), lookup])

    assert predict(make, keras, ["text"]).tolist() == [[2], [1]]


def wide(keras):
    model = keras.Sequential([keras.Input((1,), name="x"), keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    return model


def narrow_integers(keras):
    model = keras.Sequential([keras.Input((1,), dtype="int32"), keras.layers.Identity()])
    model.compile("sgd", "mse")
    return model


@quick_on("keras")
@pytest.mark.parametrize(
    ("make", "features", "labels", "message"),
    [
        (mlp, ["a", "b"], ["c"], r"takes the shape \(rows, 3\).* \(rows, 2\) from 'a', 'b'"),
        (wide, ["text"], ["a", "b"], "'x' takes float32, but was given text from 'text'"),
        (wide, ["a"], ["c"], r"'c' has the shape \(rows\).*\(rows, 2\).*sparse"),
        (wide, ["a"], ["text"], "label 'text' holds text"),
        (narrow_integers, ["n"], ["c"], "int32, which cannot hold the values of 'n'"),
    ],
    ids=["shape", "text", "label shape", "text label", "overflow"],
)
def test_a_column_that_does_not_fit_the_model_is_named(keras, make, features, labels, message):
    with pytest.raises(DataError, match=message):
        loss(make, keras, features, labels)


@quick_on("keras")
def test_a_subclassed_model_s_own_error_says_what_it_was_given(keras):
    def make(keras):
        class Net(keras.Model):
            def call(self, x):
                return tf.matmul(x, tf.ones((3, 1)))

        return Net()

    with pytest.raises(ValueError, match=r"given batches of float32\(None, 2\)"):
        predict(make, keras, [["a", "b"]])


@quick_on("keras")
def test_class_weight_takes_one_hot_labels_and_multiplies_with_row_weights(keras):
    feeder = local_runner(creator(wide, keras)).state.input_adapter
    x, one_hot = np.zeros((3, 1), "f4"), np.eye(2)[[1, 0, 1]]
    weighted = feeder.with_class_weights((x, one_hot, np.array([1, 2, 3.0])), {1: 10})
    assert weighted[2].numpy().tolist() == [10, 2, 30]
    with pytest.raises(ArgumentError, match="one output and one label"):
        feeder.with_class_weights((x, [one_hot, one_hot]), {1: 10})


STEPS = pd.DataFrame(
    {
        "p": [[1.0, 2, 3, 4], [5.0, 6, 7, 8]],
        "q": [[10, 20, 30, 40], [50, 60, 70, 80]],
        "three": [[0.0] * 3] * 2,
        "five": [[0.0] * 5] * 2,
    }
)


def identity(keras, shape, dtype="float32"):
    def make(keras):
        model = keras.Sequential([keras.Input(shape, dtype=dtype), keras.layers.Identity()])
        model.compile("sgd", "mae")
        return model

    return local_runner(creator(make, keras))


@pytest.mark.parametrize(("steps", "transform"), [(4, None), (None, dict)])
def test_each_array_column_is_a_channel(keras, steps, transform):
    runner = identity(keras, (steps, 2))
    columns = {"feature_cols": ["p", "q"], "label_cols": ["q", "p"], "transform": transform}
    x, y = runner.state.input_adapter.step_data(first_batch(runner, STEPS, **columns))
    expected = np.stack([STEPS.p.tolist(), STEPS.q.tolist()], axis=-1)
    np.testing.assert_array_equal(x, expected)
    np.testing.assert_array_equal(y, expected[..., ::-1])
    with pytest.raises(DataError, match=r"was given \(rows, 8\) from 'three', 'five'"):
        runner.state.input_adapter.features(
            first_batch(runner, STEPS, feature_cols=["three", "five"])
        )


@quick_on("tf_keras")
@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        ("float32", 2**24 + 1, "'id' has whole numbers that float32 would round"),
        ("float16", 2049, "'id' has whole numbers that float16 would round"),
        ("int64", 2.0**24 + 1, "the values of 'id' reach it as float32"),
    ],
)
def test_an_input_never_gets_a_rounded_id(keras, dtype, value, message):
    runner = identity(keras, (1,), dtype)
    small, large = (pd.DataFrame({"id": [number]}) for number in (type(value)(2048), value))
    assert (
        runner.state.input_adapter.features(first_batch(runner, small, feature_cols=["id"])) == 2048
    )
    with pytest.raises(DataError, match=message):
        runner.state.input_adapter.features(first_batch(runner, large, feature_cols=["id"]))


def test_a_sequential_model_without_an_input_never_gets_a_rounded_id():
    runner = local_runner(lambda config: keras_3.Sequential([keras_3.layers.Embedding(3, 2)]))
    with pytest.raises(DataError, match="'id' has whole numbers that float32 would round"):
        runner.state.input_adapter.features(
            first_batch(runner, pd.DataFrame({"id": [2**24 + 1]}), feature_cols=["id"])
        )


def test_a_ragged_output_gives_each_row_its_own_length(keras):
    def make(keras):
        class Counting(keras.Model):
            def call(self, x):
                return tf.ragged.range(tf.reshape(x, [-1]))

        return Counting()

    predicted = predict(make, keras, ["a"])
    assert [row.tolist() for row in predicted.rows] == [list(range(5)), list(range(7))]


def test_a_stock_loss_without_labels_is_refused(keras):
    with pytest.raises(ArgumentError, match=r"loss needs labels.*label_cols="):
        loss(mlp, keras, ["a", "b", "c"], None)

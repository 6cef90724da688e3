"""Columns whose rows differ in length reach a model's ragged inputs as RaggedTensors."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from learn.errors import DataError
from learn.prediction.tables import predict_tables
from learn.tf2.options import Options
from tests.learn.tf2.libraries import creator, only_on, quick_on
from tests.learn.tf2.models import BASKETS, SPENT, assert_close, shopper
from tests.learn.tf2.workers import assert_identical, feed, first_batch, local_runner

FRAME = pd.DataFrame({"basket": BASKETS, "spent": SPENT[:, 0]})


def taking(shape, dtype="float32"):
    def make(keras):
        x = keras.Input(shape, dtype=dtype, ragged=True, name="x")
        return keras.Model(x, keras.layers.Identity()(x))

    return make


def features(make, keras, rows, **columns):
    runner = local_runner(creator(make, keras))
    frame = pd.DataFrame({"x": rows})
    return runner.state.input_adapter.features(
        first_batch(runner, frame, feature_cols=["x"], **columns)
    )


@quick_on("keras")
def test_baskets_are_trained_on_evaluated_and_predicted_as_in_keras(workers, keras):
    data = feed(FRAME, 4, feature_cols=["basket"], label_cols=["spent"])

    def run(runner):
        runner.fit(data, None, Options(epochs=range(2)))
        outputs = predict_tables(runner, data.refs, data.selection.open(), 2, Options())
        return runner.evaluate(data, Options())["loss"], np.concatenate(list(outputs))

    results = workers.run(creator(shopper, keras), run)
    model, baskets = local_runner(creator(shopper, keras)).model, tf.ragged.constant(BASKETS)
    for rows in (slice(4), slice(4, None)) * 2:
        model.train_step((baskets[rows], tf.constant(SPENT[rows])))
    expected = model(baskets).numpy()
    assert_identical(results)
    assert_close(results[0].weights, [w.numpy() for w in model.trainable_weights])
    assert_close(results[0].value, [np.mean((expected - SPENT) ** 2), expected])


@quick_on("tf_keras")
@pytest.mark.parametrize(
    ("shape", "rows"),
    [
        ((None,), [[1, 2], [3, 4]]),
        ((None,), [[], []]),
        ((None, 2), [[[1, 2], [3, 4]], [], [[5, 6]]]),
        ((None, 2), [[], []]),
        ((None, None), [[[1], [2, 3]], [], [[], [4]]]),
        ((None, None), [[], []]),
        ((2, None), [[[1], [2, 3]], [[], [4]]]),
    ],
)
def test_any_rows_that_fit_the_input_become_a_ragged_tensor(keras, shape, rows):
    tensor = features(taking(shape), keras, rows)
    assert (tensor.to_list(), tensor.dtype, tensor.shape[1:]) == (rows, tf.float32, shape)


@quick_on("tf_keras")
@pytest.mark.parametrize(
    "split",
    [lambda texts: [text.split() for text in texts], tf.strings.split],
    ids=["lists", "RaggedTensor"],
)
def test_a_transform_may_return_ragged_rows(keras, split):
    def transform(batch):
        return {"x": split(batch["x"])}

    tensor = features(taking((None,), "string"), keras, ["a b", "", "c"], transform=transform)
    assert tensor.to_list() == [[b"a", b"b"], [], [b"c"]]


@quick_on("keras")
@pytest.mark.parametrize(
    ("make", "rows", "transform", "message"),
    [
        (taking((None,)), [1.0, 2.0], None, r"\(rows, None\), but was given \(rows\) from 'x'"),
        (taking((None, 2)), [[[1], [2, 3]], [[4]]], None, r"given \(rows, None, None\) from"),
        (taking((2, None)), [[[1], [2]], [[4]]], None, r"takes the shape \(rows, 2, None\)"),
        (taking((None,)), [["a"], ["b", "c"]], None, "takes float32, but was given text"),
        (taking((None,)), [[2**24 + 1], [1, 2]], None, "'x'.*takes float32"),
        (taking((None,)), [1, 2], lambda _: {"x": [[np.nan], [1.0, 2.0]]}, "'x' has 1 NaN"),
        (taking((None,)), [1, 2], lambda _: {"x": [[None], [1.0, 2.0]]}, "'x' has 1 null"),
        (taking((None,)), [1, 2], lambda _: {"x": [["a"], [1.0, 2.0]]}, "'x' has mixed values"),
    ],
    ids=["flat", "too ragged", "fixed axis", "text", "rounded", "nan", "null", "mixed"],
)
def test_rows_that_do_not_fit_are_named(keras, make, rows, transform, message):
    with pytest.raises(DataError, match=message):
        features(make, keras, rows, transform=transform)


@quick_on("tf_keras")
def test_a_ragged_column_is_refused_for_a_dense_input_beside_a_ragged_one(keras):
    def make(keras):
        inputs = [keras.Input((None,), ragged=True, name="a"), keras.Input((None,), name="b")]
        return keras.Model(inputs, [keras.layers.Identity()(x) for x in inputs])

    runner, rows = local_runner(creator(make, keras)), [[1.0], [2.0, 3.0]]
    batch = first_batch(runner, pd.DataFrame({"a": rows, "b": rows}), feature_cols=["a", "b"])
    with pytest.raises(DataError, match=r"'b' has rows of different lengths.*'b' is not ragged"):
        runner.state.input_adapter.features(batch)


@pytest.mark.slow
@only_on("tf_keras")
@pytest.mark.parametrize("loss", ["mse", "sparse_categorical_crossentropy"])
def test_a_loss_over_a_ragged_output_weighs_every_item_alike(workers, keras, loss):
    def make(keras):
        x = keras.Input((None,), dtype="int64", ragged=True)
        head = keras.layers.Dense(1) if loss == "mse" else keras.layers.Dense(3, "softmax")
        model = keras.Model(x, head(keras.layers.Embedding(5, 2)(x)))
        model.compile(keras.optimizers.SGD(0.5), loss)
        return model

    tokens, tags = [[1, 2, 3, 4], [2], [], [3, 1], [4]], [[0, 1, 2, 1], [2], [], [0, 0], [1]]
    frame = pd.DataFrame({"x": tokens, "y": tags})
    results = workers.fit(
        creator(make, keras), feed(frame, 4, feature_cols=["x"], label_cols=["y"])
    )
    model, x, y = local_runner(creator(make, keras)).model, *map(tf.ragged.constant, (tokens, tags))
    y = tf.cast(y, tf.float32)[..., None] if loss == "mse" else y
    for rows in (slice(4), slice(4, None)):
        model.train_on_batch(x[rows], y[rows])
    assert_close(results[0].weights, model.get_weights())

"""Keras and TensorFlow wrap the user's errors in long messages, which the driver shortens."""

import traceback

import numpy as np
import pytest
import tensorflow as tf

from learn.state.resume_point import ResumePoint
from learn.tf2.options import Options
from ray_context.workers.messages import ErrorReport
from tests.learn.tf2.libraries import cases_on_both, creator
from tests.learn.tf2.workers import feed, local_runner

ROWS = np.full((4, 2), 9, np.float32), np.ones((4, 1), np.float32)


def compiled(keras, *layers, loss="mse"):
    model = keras.Sequential(list(layers))
    model.compile(optimizer="sgd", loss=loss)
    return model


def with_call(keras, function):
    class Own(keras.layers.Layer):
        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            return function(x)

    return compiled(keras, Own(), keras.layers.Dense(1))


def missing_key(keras):
    def forward(x):
        return {"height": x}["age"]

    return with_call(keras, forward), "KeyError: 'age", '{"height": x}["age"]'


def wrong_shape(keras):
    def forward(x):
        return tf.matmul(x, tf.ones((3, 1)))

    return with_call(keras, forward), "ValueError: Dimensions must be equal", "tf.matmul(x"


def fails_when_the_graph_runs(keras):
    def forward(x):
        return tf.gather(tf.ones(4), tf.cast(x, tf.int32))

    return with_call(keras, forward), "= 9 is not in [0, 4)", "tf.gather("


def broken_loss(keras):
    def loss(labels, outputs):
        return outputs.mean()

    model = compiled(keras, keras.layers.Dense(1), loss=loss)
    return model, "has no attribute 'mean'", "return outputs.mean()"


def stock_layers(keras):
    layers = keras.Input((2,)), keras.layers.Embedding(4, 1), keras.layers.GlobalAvgPool1D()
    return compiled(keras, *layers), "= 9 is not in [0, 4)", "embedding"


def stock_shapes(keras):
    layers = keras.layers.Reshape((3,)), keras.layers.Dense(1)
    return compiled(keras, *layers), "size of", "given batches of float32(None, 2)"


def in_numpy(keras):
    def forward(x):
        return tf.ensure_shape(tf.numpy_function(lambda rows: rows[99], [x], x.dtype), x.shape)

    return with_call(keras, forward), "IndexError: index 99", "rows[99]"


@pytest.mark.parametrize(
    ("case", "keras"),
    cases_on_both(
        quick=[fails_when_the_graph_runs, missing_key],
        slow=[wrong_shape, broken_loss, stock_layers, stock_shapes, in_numpy],
    ),
    indirect=["keras"],
)
def test_the_error_is_short_and_has_the_users_line(case, keras):
    _, message, line = case(keras)
    runner = local_runner(creator(lambda keras: case(keras)[0], keras))
    with pytest.raises(Exception) as caught:
        runner.fit(feed(ROWS, 4), None, Options(), ResumePoint(initial=runner.snapshot()))
    on_worker = caught.value.with_traceback(caught.value.__traceback__.tb_next)
    error = ErrorReport.of(on_worker).to_error(0)
    printed = "".join(traceback.format_exception(error))
    assert message in printed.splitlines()[0]
    assert line in str(error)
    assert len(printed.splitlines()) <= 15
    assert "autograph_generated" not in printed
    assert case in (stock_layers, stock_shapes) or "-packages" not in printed
    assert "steps.py" in error.full_traceback

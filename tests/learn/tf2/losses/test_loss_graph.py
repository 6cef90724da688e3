"""A loss that broadcasts its labels against the outputs by accident is refused."""

import numpy as np
import pytest
import tensorflow as tf

from learn.errors import ArgumentError
from learn.tf2.options import Options
from tests.learn.tf2.libraries import creator, only_on, quick_on
from tests.learn.tf2.models import regression
from tests.learn.tf2.workers import feed, local_runner

X, Y = regression(16, width=1)


def identity(keras, loss, **arguments):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    model.compile("sgd", loss, **arguments)
    return model


def evaluate(make, keras, data=(X, Y)):
    return local_runner(creator(make, keras)).evaluate(feed(data, 8), Options())


@pytest.mark.parametrize("eagerly", [False, True])
@pytest.mark.parametrize("inner", [lambda f: f, tf.function], ids=["plain", "tf.function"])
@quick_on("keras")
def test_a_loss_that_broadcasts_is_refused(keras, eagerly, inner):
    def make(keras):
        @inner
        def loss(y, output):
            return tf.reduce_mean((y - tf.squeeze(output)) ** 2)

        return identity(keras, loss, run_eagerly=eagerly)

    with pytest.raises(ArgumentError, match=r"broadcast to \(rows, rows\)"):
        evaluate(make, keras)


@only_on("keras")  # tf_keras adds the labels' axis itself
def test_a_loss_class_that_broadcasts_labels_from_a_data_creator_is_refused(keras):
    def make(keras):
        class Squared(keras.losses.Loss):
            def call(self, y, output):
                return (y - output) ** 2

        return identity(keras, Squared())

    def rows(config, batch_size):
        return tf.data.Dataset.from_tensor_slices((X, Y[:, 0])).batch(batch_size)

    with pytest.raises(ArgumentError, match=r"broadcast to \(rows, rows\)"):
        evaluate(make, keras, rows)


def test_a_ranking_loss_may_compare_all_pairs(keras):
    def ranking(y, output):
        return tf.reduce_mean(tf.abs(output - output[:, 0]) * tf.abs(y - y[:, 0]), axis=1)

    x, y = X[8:16], Y[8:16]
    logs = evaluate(lambda keras: identity(keras, ranking), keras, (x, y))
    assert logs["loss"] == pytest.approx(np.mean(np.abs(x - x.T) * np.abs(y - y.T)))

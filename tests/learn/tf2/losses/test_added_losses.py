"""What layers pass to add_loss trains on three workers as it does in Keras's own fit."""

import pytest
import tensorflow as tf

from learn.errors import ArgumentError
from learn.tf2.options import Options
from tests.learn.tf2.libraries import creator, quick_on
from tests.learn.tf2.models import mlp, sgd
from tests.learn.tf2.stock_fit import BATCH, Case, X, Y, check_case
from tests.learn.tf2.workers import feed, local_runner


def masked_mean(h):
    mask = tf.cast(h > -0.2, h.dtype)
    return tf.reduce_sum(mask * h**2) / (tf.reduce_sum(mask) + 1)


def contrastive(h):
    logits = tf.matmul(h[:, :2], h[:, 2:], transpose_b=True)
    labels = tf.range(tf.shape(h)[0])
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def covariance(h):
    centred = h - tf.reduce_mean(h, 0)
    return tf.reduce_sum(tf.matmul(centred, centred, transpose_a=True) ** 2) / 50


def adding(keras, functions, *before, **arguments):
    class Adding(keras.layers.Layer):
        def call(self, h):
            for function in functions:
                self.add_loss(function(h))
            return h

    return mlp(keras, optimizer=sgd(keras), middle=[*before, Adding(**arguments)])


@quick_on("keras")
def test_a_masked_mean_is_that_of_the_global_batch(workers, keras):
    check_case(workers, Case(lambda keras: adding(keras, [masked_mean])), keras)


@pytest.mark.slow
def test_values_that_are_no_means_are_those_of_the_global_batch(workers, keras):
    def make(keras):
        summed = keras.losses.MeanSquaredError(reduction="sum")
        functions = [
            lambda h: 0.1 * tf.reduce_sum(h**2),
            lambda h: tf.reduce_max(h) + tf.reduce_mean(h),
            lambda h: tf.sqrt(summed(h[:, :2], h[:, 2:])),
            lambda h: tf.reduce_sum(h**2) / tf.cast(tf.size(h), h.dtype),
            masked_mean,
            contrastive,
            covariance,
        ]

        def sparsity(h):
            return tf.reduce_sum((tf.reduce_mean(h, 0) - 0.5) ** 2)

        return adding(keras, functions, activity_regularizer=sparsity)

    check_case(workers, Case(make), keras)


@quick_on("tf_keras")
@pytest.mark.parametrize(("function", "gathers"), [(tf.reduce_mean, False), (masked_mean, True)])
def test_means_and_stock_regularisers_gather_nothing(keras, function, gathers):
    def make(keras):
        norm, huber = keras.layers.BatchNormalization(), keras.losses.Huber()
        functions = [lambda h: 1 - 0.5 * function(h), lambda y: huber(y, -y)]
        return adding(
            keras, functions, norm, activity_regularizer=keras.regularizers.L1L2(0.1, 0.1)
        )

    runner = local_runner(creator(make, keras))
    runner.fit(feed((X, Y), BATCH), None, Options())
    assert runner.state.steps.global_batch.gathers_added_losses == gathers


@quick_on("keras")
def test_a_value_that_cannot_be_computed_again_is_refused(workers, keras):
    def make(keras):
        root = tf.function(tf.sqrt)
        return adding(keras, [lambda h: root(tf.reduce_sum(h**2))])

    with pytest.raises(ArgumentError, match="given to add_loss is not a mean over rows"):
        workers.fit(creator(make, keras), feed((X, Y), BATCH))

"""Metrics are computed over the rows of all workers, or are refused by name."""

import numpy as np
import pytest
import tensorflow as tf

from learn.errors import ArgumentError
from tests.learn.tf2.libraries import creator, quick_on
from tests.learn.tf2.models import mlp, regression
from tests.learn.tf2.workers import feed, local_runner

X, Y = regression(15)


def running(keras, combine):
    class Running(keras.metrics.Metric):
        def __init__(self, name="running", **arguments):
            super().__init__(name=name, **arguments)
            self.value = self.add_weight(name="value", shape=(), initializer="zeros")

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.value.assign(combine(tf.convert_to_tensor(self.value), tf.abs(y_true - y_pred)))

        def result(self):
            return tf.convert_to_tensor(self.value)

    return Running()


@quick_on("keras")
def test_every_kind_of_metric_is_over_all_rows(workers, keras):
    def cubed(y_true, y_pred):  # one number for the batch
        return tf.reduce_mean(tf.abs(y_true - y_pred) ** 3)

    def make(keras):
        total = running(keras, lambda value, errors: value + tf.reduce_sum(errors))
        return mlp(keras, metrics=[cubed, total, keras.metrics.RootMeanSquaredError(name="rmse")])

    errors = np.abs(local_runner(creator(make, keras)).model(X).numpy() - Y)
    expected = {
        "loss": np.mean(errors**2),
        "cubed": np.mean(errors**3),
        "running": errors.sum(),
        "rmse": np.sqrt(np.mean(errors**2)),
    }
    assert workers.evaluate(creator(make, keras), feed((X, Y), 7)) == pytest.approx(
        expected, rel=1e-5
    )


@quick_on("keras")
def test_a_metric_that_cannot_be_merged_is_named(workers, keras):
    def make(keras):
        largest = running(keras, lambda value, errors: tf.maximum(value, tf.reduce_max(errors)))
        return mlp(keras, metrics=[largest])

    with pytest.raises(ArgumentError, match="'running' has a state that is not a sum"):
        workers.evaluate(creator(make, keras), feed((X[:6], Y[:6]), 6))


@quick_on("tf_keras")
def test_a_custom_step_s_tracker_is_a_mean_over_rows(workers, keras):
    def make(keras):
        class Net(keras.Sequential):
            def test_step(self, data):
                self.tracker.update_state(tf.reduce_mean(data[1]))
                return {"label": self.tracker.result()}

        model = Net([keras.Input((3,)), keras.layers.Dense(1)])
        model.tracker = keras.metrics.Mean(name="label")
        model.compile("sgd", "mse")
        return model

    logs = workers.evaluate(creator(make, keras), feed((X, Y), 7))
    assert logs == pytest.approx({"label": Y.mean()}, rel=1e-5)

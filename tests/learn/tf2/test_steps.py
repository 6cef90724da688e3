"""Models as Keras's guides write them, on three workers against stock Keras."""

import numpy as np
import pytest
import tensorflow as tf

from learn.errors import ArgumentError
from learn.tf2.options import Options
from tests.learn.tf2.workers import alone, assert_close, creator, feed, mlp, on, regression

X, Y = regression(17)


def stock(make, keras):
    model = alone(creator(make, keras)).model
    return model, model.fit(X, Y, 8, epochs=2, shuffle=False, verbose=0).history


def gradient_step(model, x, y):
    with tf.GradientTape() as tape:
        predicted = model(x)
        errors = tf.square(predicted - y)
        loss = tf.reduce_mean(errors)
    gradients = tape.gradient(loss, model.trainable_weights)
    model.optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
    return predicted, errors


def test_a_tracker_that_a_training_step_logs_under_another_name(team, keras):
    def make(keras):
        class Net(keras.Sequential):
            def train_step(self, data):
                self.tracker.update_state(gradient_step(self, *data)[1])
                return {"loss": self.tracker.result()}

            @property
            def metrics(self):
                return [self.tracker]

        model = Net([keras.Input((3,)), keras.layers.Dense(1)])
        model.tracker = keras.metrics.Mean(name="total_loss")
        model.compile("sgd")
        return model

    results = team.fit(creator(make, keras), feed((X, Y), 8), epochs=2)
    assert_close(results[0].logged("loss"), stock(make, keras)[1]["loss"])


@pytest.mark.parametrize("keras", ["keras"], indirect=True)
def test_a_step_that_logs_the_compiled_metrics_as_one(team, keras):
    def make(keras):
        class Net(keras.Sequential):
            def train_step(self, data):
                predicted, errors = gradient_step(self, *data)
                for metric in self.metrics:
                    metric.update_state(
                        *([errors] if metric.name == "loss" else [data[1], predicted])
                    )
                return {metric.name: metric.result() for metric in self.metrics}

        model = Net([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", metrics=["mae"])
        return model

    results, history = (
        team.fit(creator(make, keras), feed((X, Y), 8), epochs=2),
        stock(make, keras)[1],
    )
    for name in ("loss", "mae"):
        assert_close(results[0].logged(name), history[name])


@on("keras")
def test_position_embeddings_and_a_summed_loss_inside_ones_own(team, keras):
    def make(keras):
        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.places, self.last = keras.layers.Embedding(3, 2), keras.layers.Dense(1)

            def call(self, x):
                placed = tf.tanh(x[..., None] + self.places(tf.range(tf.shape(x)[1])))
                return self.last(tf.reshape(placed, [-1, 6]))

        summed, model = keras.losses.MeanSquaredError(reduction="sum"), Net()
        model(X)
        model.compile(
            keras.optimizers.Adam(0.01),
            lambda y, p: summed(y, p) / tf.cast(tf.shape(y)[0], tf.float32),
        )
        return model

    results = team.fit(creator(make, keras), feed((X, Y), 8), epochs=2)
    assert_close(results[0].weights, stock(make, keras)[0].get_weights())


@pytest.mark.parametrize("keras", ["keras"], indirect=True)
def test_metrics_with_their_state_in_a_plain_variable_or_in_python(team, keras):
    def make(keras, in_python=False):
        class Count(keras.metrics.Metric):
            def __init__(self):
                super().__init__(name="count")
                self.seen = [] if in_python else tf.Variable(0.0)

            def update_state(self, y_true, y_pred, sample_weight=None):
                if in_python:
                    self.seen.extend(y_true.numpy())
                else:
                    self.seen.assign_add(tf.cast(tf.size(y_true), tf.float32))

            def result(self):
                return len(self.seen) if in_python else tf.identity(self.seen)

            def reset_state(self):
                self.seen.clear() if in_python else self.seen.assign(0.0)

        return mlp(keras, metrics=[Count()], run_eagerly=in_python)

    assert team.evaluate(creator(make, keras), feed((X, Y), 8))["count"] == 17
    in_python = creator(lambda keras: make(keras, in_python=True), keras)
    assert alone(in_python).evaluate(feed((X, Y), 8), Options())["count"] == 17
    with pytest.raises(ArgumentError, match="'count' keeps its state outside variables"):
        team.evaluate(in_python, feed((X, Y), 8))


@pytest.mark.parametrize("keras", ["tf_keras"], indirect=True)
def test_a_model_with_no_call_keeps_its_own_variables(keras):
    def make(keras):
        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.scale = tf.Variable(1.0)

            def train_step(self, data):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(tf.square(self.scale * data[1]))
                self.optimizer.apply_gradients([(tape.gradient(loss, self.scale), self.scale)])
                return {"loss": loss}

        model = Net()
        model.compile("adam")
        return model

    runner = alone(creator(make, keras))
    runner.fit(feed((X, Y), 8), None, Options())
    rebuilt = alone(creator(make, keras), runner.snapshot())
    assert rebuilt.model.scale.numpy() == runner.model.scale.numpy() < 1


@on("keras")
def test_each_fit_of_a_few_steps_shuffles_a_dataset_anew(keras):
    def data(config, batch_size):
        return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(17).repeat().batch(batch_size)

    runner = alone(creator(lambda keras: mlp(keras, optimizer=keras.optimizers.SGD(0.0)), keras))
    losses = [runner.fit(feed(data, 4), None, Options(steps=1))[0]["loss"] for _ in range(3)]
    assert len(np.unique(losses)) == 3


@on("keras")
def test_a_callback_that_compiles_again_is_refused(keras):
    class Stages(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.compile("sgd", "mse")

    with pytest.raises(ArgumentError, match="compiled the model again"):
        alone(creator(mlp, keras)).fit(feed((X, Y), 8), None, Options(callbacks=(Stages(),)))

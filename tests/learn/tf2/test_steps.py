"""Custom steps, as Keras's guides write them, train as in Keras and are traced only once."""

import numpy as np
import pytest
import tensorflow as tf

from learn.errors import ArgumentError
from learn.tf2.options import Options
from tests.learn.tf2.libraries import creator, only_on, quick_on
from tests.learn.tf2.models import assert_close, mlp, regression
from tests.learn.tf2.workers import feed, local_runner

X, Y = regression(17)


def stock(make, keras):
    model = local_runner(creator(make, keras)).model
    return model, model.fit(X, Y, 8, epochs=2, shuffle=False, verbose=0).history


def gradient_step(model, x, y):
    with tf.GradientTape() as tape:
        predicted = model(x)
        errors = tf.square(predicted - y)
        loss = tf.reduce_mean(errors)
    gradients = tape.gradient(loss, model.trainable_weights)
    model.optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
    return predicted, errors


@pytest.mark.slow
def test_a_tracker_that_a_training_step_logs_under_another_name(workers, keras):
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

    results = workers.fit(creator(make, keras), feed((X, Y), 8), epochs=2)
    assert_close(results[0].logged("loss"), stock(make, keras)[1]["loss"])


@pytest.mark.slow
@only_on("keras")
def test_a_step_that_logs_the_compiled_metrics_as_one(workers, keras):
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
        workers.fit(creator(make, keras), feed((X, Y), 8), epochs=2),
        stock(make, keras)[1],
    )
    for name in ("loss", "mae"):
        assert_close(results[0].logged(name), history[name])


@pytest.mark.slow
def test_position_embeddings_and_a_summed_loss_inside_ones_own(workers, keras):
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

    results = workers.fit(creator(make, keras), feed((X, Y), 8), epochs=2)
    assert_close(results[0].weights, stock(make, keras)[0].get_weights())


@pytest.mark.slow
@only_on("keras")
def test_metrics_with_their_state_in_a_plain_variable_or_in_python(workers, keras):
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

    assert workers.evaluate(creator(make, keras), feed((X, Y), 8))["count"] == 17
    in_python = creator(lambda keras: make(keras, in_python=True), keras)
    assert local_runner(in_python).evaluate(feed((X, Y), 8), Options())["count"] == 17
    with pytest.raises(ArgumentError, match="'count' keeps its state outside variables"):
        workers.evaluate(in_python, feed((X, Y), 8))


@only_on("tf_keras")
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

    runner = local_runner(creator(make, keras))
    runner.fit(feed((X, Y), 8), None, Options())
    rebuilt = local_runner(creator(make, keras), runner.snapshot())
    assert rebuilt.model.scale.numpy() == runner.model.scale.numpy() < 1


@quick_on("keras")
def test_a_second_fit_and_other_batch_sizes_trace_nothing(keras):
    def make(keras):
        class Counting(keras.layers.Layer):
            def call(self, x):
                tf.counted_traces += not tf.executing_eagerly()
                return x

        return mlp(keras, middle=[Counting()])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tf, "counted_traces", 0, raising=False)
        runner = local_runner(creator(make, keras))
        tf.counted_traces = 0
        counts = []
        for batch_size in (7, 4):
            runner.fit(feed((X, Y), batch_size), feed((X, Y), batch_size), Options())
            counts.append(tf.counted_traces)
    assert 0 < counts[0] == counts[1]


@pytest.mark.slow
def test_one_worker_may_retrace_alone(workers, keras):
    def make(keras):
        layers = [keras.layers.Embedding(9, 1), keras.layers.GlobalAveragePooling1D()]
        model = keras.Sequential([keras.Input((None,), dtype="int64"), *layers])
        model.compile("sgd", "mse")
        return model

    def lengthen(batch):  # repeats leave the mean as it is
        return {**batch, "x": np.tile(batch["x"], 5 if 4 in batch["x"] else 1)}

    x, y = np.arange(9)[:, None], Y[:9]
    results = workers.fit(creator(make, keras), feed((x, y), 3, transform=lengthen))
    model = local_runner(creator(make, keras)).model
    model.fit(x, y, 3, shuffle=False, verbose=0)
    assert_close(results[1].weights, model.get_weights())


@only_on("tf_keras")
def test_tf_keras_keeps_autograph_and_the_trainable_layers_of_compile(keras):
    def make(keras):
        class Flip(keras.layers.Layer):
            def call(self, x):
                return -x if tf.reduce_sum(x) > 0 else x

        model = mlp(keras, middle=[Flip()])
        model.layers[0].trainable = False
        return model

    runner, stock = local_runner(creator(make, keras)), local_runner(creator(make, keras)).model
    runner.fit(feed((X, Y), 7), None, Options())
    stock.fit(X, Y, 7, shuffle=False, verbose=0)
    assert_close(runner.model.get_weights(), stock.get_weights())

"""BatchNormalization on several workers gives what Keras's own fit gives in one process."""

import os
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from learn.errors import ArgumentError
from learn.tf2 import strategy
from learn.tf2.adapters.library import keras_of, weights_of
from learn.tf2.options import Options
from tests.learn.tf2.libraries import cases_on_both, creator, only_on, quick_on
from tests.learn.tf2.models import (
    assert_close,
    mlp,
    norm,
    only_norm,
    regression,
    sgd,
    towers,
)
from tests.learn.tf2.stock_fit import BATCH, Case, check_case
from tests.learn.tf2.workers import Workers, assert_identical, feed, local_runner, spec

# Three workers get 3, 2 and 2 rows of the first batch, and 1, 1 and 0 of the second.
ROWS = 9
X, Y = regression(ROWS)
RANDOM = np.random.default_rng(2)
IMAGES = RANDOM.normal(size=(ROWS, 3, 2, 2)).astype("f4")
TOKENS = RANDOM.integers(1, 9, (ROWS, 4)) * (np.arange(4) < RANDOM.integers(2, 5, (ROWS, 1)))
TOKENS[[1, 4]] = 0  # the second worker's whole share of the first batch is masked


def between_dense_layers():
    return Case(lambda k: mlp(k, optimizer=sgd(k), middle=[norm(k)]), (X, Y))


def summed_loss_and_synchronized():
    def make(keras):
        loss = keras.losses.MeanSquaredError(reduction="sum")
        return mlp(keras, loss, keras.optimizers.SGD(0.01), [norm(keras, synchronized=True)])

    return Case(make, (X, Y))


def share_of_ignored_labels():
    def make(keras):
        layers = [keras.layers.Dense(4, "tanh"), norm(keras), keras.layers.Dense(3, "softmax")]
        model = keras.Sequential([keras.Input((3,)), *layers])
        model.compile(sgd(keras), keras.losses.SparseCategoricalCrossentropy(ignore_class=2))
        return model

    return Case(make, (X, np.array([0, 2, 1, 1, 2, 0, 0, 2, 1])))


def masked_steps():
    def make(keras):
        layers = [keras.layers.Embedding(9, 3, mask_zero=True), norm(keras), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,), dtype="int64"), *layers])
        model.compile(sgd(keras), "mse")
        return model

    return Case(make, (TOKENS, np.random.default_rng(3).normal(size=(ROWS, 4, 1)).astype("f4")))


def images():
    """The second layer has its channels on another axis, and one value for each in a row."""

    def make(keras):
        layers = keras.layers
        first = [layers.Conv2D(3, 1, activation="tanh"), norm(keras), layers.Flatten()]
        second = [layers.Reshape((18, 1, 1)), norm(keras, axis=1), layers.Flatten()]
        model = keras.Sequential([keras.Input((3, 2, 2)), *first, *second, layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.01), "mse")
        return model

    return Case(make, (IMAGES, Y))


def renormalised():
    return Case(lambda k: mlp(k, optimizer=sgd(k), middle=[norm(k, renorm=True)]), (X, Y))


def parallel_branches():
    return Case(towers, (X, Y))


def own_step_with_a_gradient_penalty():
    def make(keras):
        class Net(keras.Sequential):
            def train_step(self, data):
                x, y = data
                with tf.GradientTape() as tape:
                    with tf.GradientTape() as inner:
                        inner.watch(x)
                        squares = self(x, training=True) ** 2
                    slope = inner.gradient(squares, x)
                    loss = tf.reduce_mean((squares - y) ** 2) + tf.reduce_mean(slope**2)
                gradients = tape.gradient(loss, self.trainable_weights)
                self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
                return {"last": loss}

        dense = keras.layers.Dense
        model = Net([keras.Input((3,)), dense(4, "tanh"), norm(keras), dense(1, "tanh")])
        model.compile(keras.optimizers.SGD(0.01), "mse")
        return model

    return Case(make, (X, Y))


def run_eagerly():
    return Case(lambda k: mlp(k, optimizer=sgd(k), middle=[norm(k)], run_eagerly=True), (X, Y))


def loss_of_the_whole_batch():
    def rmse(y, output):
        return tf.sqrt(tf.reduce_mean((y - output) ** 2))

    return Case(lambda k: mlp(k, rmse, sgd(k), [norm(k)]), (X, Y), by_rows=("loss",))


def inside_compute_loss():
    """Every worker has all the rows there, so the layer must not sum them again."""

    def make(keras):
        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.dense, self.norm = keras.layers.Dense(1, "tanh"), norm(keras)
                self.norm.build((None, 1))

            def call(self, x):
                return self.dense(x)

            def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
                return tf.reduce_mean((self.norm(y_pred, training=True) - y) ** 2)

        model = Net()
        model(X)
        model.compile(sgd(keras))
        return model

    return Case(make, (X, Y))


def spectral_normalization():
    """Its forward pass changes weights, and the worker with no rows must change them too."""

    def make(keras):
        layer = keras.layers.SpectralNormalization(keras.layers.Dense(4))
        return mlp(keras, optimizer=sgd(keras), middle=[layer])

    return Case(make, (X, Y))


@pytest.mark.parametrize(
    ("case", "keras"),
    [
        *cases_on_both(
            quick=[between_dense_layers],
            slow=[
                images,
                summed_loss_and_synchronized,
                share_of_ignored_labels,
                masked_steps,
                renormalised,
                parallel_branches,
                own_step_with_a_gradient_penalty,
                run_eagerly,
                loss_of_the_whole_batch,
                inside_compute_loss,
            ],
        ),
        # tf_keras's SpectralNormalization cannot be built without TF_USE_LEGACY_KERAS.
        pytest.param(spectral_normalization, "keras", marks=pytest.mark.slow),
    ],
    indirect=["keras"],
)
def test_batch_norm_on_three_workers_matches_stock_keras(workers, case, keras):
    check_case(workers, case(), keras)


@pytest.mark.slow
def test_batch_norm_with_tensorflow_s_collectives_matches_stock_keras(keras):
    with closing(Workers(3, strategy.MultiWorkerStrategy)) as group:
        for case in (parallel_branches(), own_step_with_a_gradient_penalty()):
            check_case(group, case, keras)


@pytest.mark.parametrize(
    ("case", "keras"),
    cases_on_both(slow=[between_dense_layers, renormalised]),
    indirect=["keras"],
)
def test_a_global_batch_of_one_row_uses_the_moving_statistics(workers, case, keras):
    make, data = creator(case().make, keras), feed((X[:8], Y[:8]), BATCH)
    model = local_runner(make).model
    model.train_on_batch(X[:7], Y[:7])
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(X[7:8], training=False) - Y[7:8]) ** 2)
    gradients = tape.gradient(loss, model.trainable_weights)
    model.optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))

    single = local_runner(make)
    single.fit(data, None, Options())
    assert_close(single.model.get_weights(), model.get_weights())
    assert_close(workers.fit(make, data)[0].weights, model.get_weights())


@pytest.mark.slow
def test_accumulated_parts_are_normalised_one_batch_at_a_time(workers, keras):
    make = between_dense_layers().make
    # One step, of parts with 7 rows and with 2.
    results = workers.fit(spec(make, keras, accumulate_steps=2), feed((X, Y), 2 * BATCH))
    model = local_runner(creator(make, keras)).model
    with tf.GradientTape() as tape:
        outputs = tf.concat([model(x, training=True) for x in (X[:BATCH], X[BATCH:])], 0)
        loss = tf.reduce_mean((outputs - Y) ** 2)
    gradients = tape.gradient(loss, model.trainable_weights)
    model.optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
    assert_close(results[0].weights, model.get_weights())


@pytest.mark.slow
def test_the_statistics_include_the_padding_of_the_global_batch(workers, keras):
    def pad(batch):
        longest = max(map(len, batch["x"]))
        padded = [np.pad(row, (0, longest - len(row))) for row in batch["x"]]
        return batch | {"x": np.stack(padded)}

    def make(keras):
        layers = keras.layers.BatchNormalization(momentum=0.0), keras.layers.GlobalMaxPool1D()
        model = keras.Sequential([keras.Input((None, 1)), *layers])
        model.compile("sgd", "mse")
        return model

    frame = pd.DataFrame({"x": [[1.0, 2.0, 3.0, 4.0], [5.0], [6.0, 7.0]], "y": [0.0, 1.0, 2.0]})
    data = feed(frame, 3, feature_cols=["x"], label_cols=["y"], transform=pad)
    padded = pad({"x": frame["x"]})["x"]
    results = workers.fit(creator(make, keras), data)
    assert_close(results[0].weights[2:], [[padded.mean()], [padded.var()]])


@quick_on("tf_keras")
@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_worker_skips_the_statistics_of_one_pixel(keras, jit_compile):
    def make(keras):
        layer = keras.layers.BatchNormalization(momentum=0.5)
        model = keras.Sequential([keras.Input((1, 1, 3)), layer])
        model.compile("sgd", "mse", jit_compile=jit_compile)
        return model

    runner, x = local_runner(creator(make, keras)), X[:8, None, None]
    runner.fit(feed((x, x), BATCH), None, Options())
    variance = X[:BATCH].var(0, ddof=int(keras.__name__ == "tf_keras"))
    assert_close(runner.model.get_weights()[2:], [X[:BATCH].mean(0) / 2, (1 + variance) / 2])


@pytest.mark.slow
def test_a_large_mean_does_not_swamp_the_variance(workers, keras):
    x = X + np.float32(3000)
    *_, mean, variance = workers.fit(creator(only_norm, keras), feed((x, X), ROWS))[0].weights
    np.testing.assert_allclose(mean, x.mean(0, "f8"), rtol=1e-6)
    np.testing.assert_allclose(variance, x.var(0, "f8"), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_keeps_the_statistics_in_float32(workers, keras, precision):
    def make(keras):
        layers = [keras.layers.BatchNormalization(momentum=0.0), keras.layers.Flatten()]
        model = keras.Sequential([keras.Input((3, 2, 2)), *layers, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    x = np.rint(IMAGES * 20) * 8  # exact in half precision, whose range the squares exceed
    results = workers.fit(spec(make, keras, precision=precision), feed((x, Y), ROWS))
    ddof = int(keras.__name__ == "tf_keras")
    assert_close(results[0].weights[2:4], [x.mean((0, 1, 2)), x.var((0, 1, 2), ddof=ddof)])


@quick_on("tf_keras")
@pytest.mark.parametrize("synchronized", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_without_the_option_only_synchronized_layers_use_all_rows(workers, keras, synchronized):
    given = spec(lambda k: only_norm(k, synchronized=synchronized), keras, sync_batch_norm=False)
    results = workers.fit(given, feed((X[:6], X[:6]), 6))
    rows = X[:6] if synchronized else X[0:6:3]
    assert_identical(results)
    assert_close(results[2].weights[2:], [rows.mean(0), rows.var(0)])


@pytest.mark.slow
def test_a_callback_can_run_the_model_on_one_rank(workers, keras):
    def fit(runner):
        seen = []

        def run(number, logs):
            if os.environ["RANK"] == "1":
                seen.append(runner.model(X, training=True).numpy())

        keras = keras_of(runner.model)
        callback = keras.callbacks.LambdaCallback(on_train_batch_end=run, on_epoch_end=run)
        runner.fit(feed((X, Y), BATCH), None, Options(callbacks=(callback,), epochs=range(2)))
        return seen

    results = workers.run(creator(towers, keras), fit)
    model = local_runner(creator(towers, keras)).model
    model.fit(X, Y, BATCH, epochs=2, shuffle=False, verbose=0)
    assert [len(result.value) for result in results] == [0, 6, 0]
    assert_close(results[0].weights, model.get_weights())
    assert_close(results[1].value[-1:], [model(X, training=True)])


@pytest.mark.slow
def test_the_layers_are_plain_after_a_fit(workers, keras):
    def described(runner):
        layer = runner.model.layers[1]
        return type(layer).call.__module__, layer.get_config(), getattr(layer, "fused", None)

    def fit(runner):
        before = described(runner)
        runner.fit(feed((IMAGES, Y), BATCH), None, Options())
        return before, described(runner), "_moments" in vars(runner.model.layers[1])

    before, after, is_patched = workers.run(creator(images().make, keras), fit)[0].value
    assert (after, is_patched) == (before, False)


def in_a_branch(keras):
    class Sometimes(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.norm = norm(keras, name="inner")

        def build(self, shape):
            self.norm.build(shape)

        def call(self, x, training=None):
            return tf.cond(x[0, 0] > 0, lambda: self.norm(x, training=training), lambda: x)

    return mlp(keras, middle=[Sometimes()])


@quick_on("keras")
def test_a_layer_that_some_workers_might_skip_is_refused(workers, keras):
    with pytest.raises(ArgumentError, match=r"'inner' runs inside tf.cond.*sync_batch_norm=False"):
        workers.fit(creator(in_a_branch, keras), feed((X, Y), BATCH))


@pytest.mark.slow
def test_without_the_option_some_workers_may_skip_a_layer(workers, keras):
    local = spec(in_a_branch, keras, sync_batch_norm=False)
    assert_identical(workers.fit(local, feed((X, Y), BATCH)))


@pytest.mark.slow
def test_a_subclass_with_statistics_of_its_own_is_refused(workers, keras):
    def make(keras):
        class Own(keras.layers.BatchNormalization):
            def call(self, x, training=None):
                self.moving_mean.assign(tf.reduce_mean(x, 0))
                return x - self.moving_mean

        return mlp(keras, middle=[Own()])

    with pytest.raises(ArgumentError, match=r"moving_mean.* differs between the workers"):
        workers.fit(creator(make, keras), feed((X, Y), BATCH))


@pytest.mark.slow
def test_a_loop_round_the_whole_backward_pass_is_allowed(workers, keras):
    def make(keras):
        class Net(keras.Sequential):
            def train_step(self, data):
                def once(number):
                    weights = self.trainable_weights
                    with tf.GradientTape() as tape:
                        loss = tf.reduce_mean((self(data[0], training=True) - data[1]) ** 2)
                    for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
                        weight.assign_sub(0.05 * gradient)
                    return [number + 1]

                tf.while_loop(lambda number: number < 2, once, [0])
                return {}

        dense = keras.layers.Dense
        model = Net([keras.Input((3,)), dense(4, "tanh"), norm(keras), dense(1)])
        model.compile("sgd", "mse")
        return model

    results = workers.fit(creator(make, keras), feed((X, Y), BATCH))
    model = local_runner(creator(make, keras)).model
    for rows in (slice(BATCH), slice(BATCH, None)):
        model.train_step((tf.constant(X[rows]), tf.constant(Y[rows])))
    assert_close(results[0].weights, [weight.numpy() for weight in weights_of(model)])


@only_on("tf_keras")
def test_virtual_batches_are_refused(workers, keras):
    with pytest.raises(ArgumentError, match="has a virtual_batch_size"):
        workers.fit(creator(lambda k: only_norm(k, virtual_batch_size=2), keras), feed((X, X), 6))

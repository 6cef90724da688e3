"""Three workers give the weights and the logs of Keras's own fit in one process."""

import numpy as np
import pytest
import tensorflow as tf

from learn.tf2.options import Options
from tests.learn.tf2.libraries import cases_on_both, creator, quick_on
from tests.learn.tf2.models import mlp, sgd
from tests.learn.tf2.stock_fit import (
    BATCH,
    CLASSES,
    ROWS,
    TOKENS,
    WEIGHTS,
    Case,
    X,
    Y,
    assert_as_stock,
    check_case,
)
from tests.learn.tf2.workers import assert_identical, feed, local_runner


def classifier(keras, loss, **arguments):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, "softmax")])
    model.compile(sgd(keras), loss, **arguments)
    return model


def regularised_sum():
    def make(keras):
        penalty = keras.regularizers.L2(0.1)
        dense = keras.layers.Dense(2, kernel_regularizer=penalty, activity_regularizer=penalty)
        loss = keras.losses.MeanSquaredError(reduction="sum")
        return mlp(keras, loss, keras.optimizers.SGD(0.01), [dense], metrics=["mae"])

    return Case(make)


def row_weights():
    return Case(lambda k: mlp(k, optimizer=sgd(k), weighted_metrics=["mae"]), (X, Y, WEIGHTS))


def class_weights():
    def make(keras):
        return classifier(keras, "sparse_categorical_crossentropy", metrics=["accuracy"])

    return Case(make, (X, CLASSES), {"class_weight": {0: 0.2, 1: 1.0, 2: 3.0}})


def ignored_class():
    def make(keras):
        return classifier(keras, keras.losses.SparseCategoricalCrossentropy(ignore_class=2))

    return Case(make, (X, np.where(np.arange(ROWS) % 3 == 1, 2, CLASSES % 2)))


def masked_embedding():
    def make(keras):
        layers = [keras.layers.Embedding(12, 3, mask_zero=True), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,), dtype="int64"), *layers])
        model.compile(sgd(keras), "mse")
        return model

    return Case(make, (TOKENS, np.random.default_rng(2).normal(size=(ROWS, 4, 1)).astype("f4")))


def embedding_with_adam():
    def make(keras):
        layers = [keras.layers.Embedding(12, 3), keras.layers.Flatten(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,), dtype="int64"), *layers])
        model.compile(keras.optimizers.Adam(0.05, global_clipnorm=0.5), "mse")
        return model

    return Case(make, (TOKENS, Y))


def several_inputs_and_outputs():
    def make(keras):
        a, b = keras.Input((3,)), keras.Input((1,))
        joined = keras.layers.Dense(4, "tanh")(keras.layers.Concatenate()([a, b]))
        amount = keras.layers.Dense(1, name="amount")(joined)
        kind = keras.layers.Dense(3, "softmax", name="kind")(joined)
        model = keras.Model([a, b], [amount, kind])
        losses = [keras.losses.Huber(reduction="sum"), "sparse_categorical_crossentropy"]
        model.compile(sgd(keras), losses, loss_weights=[0.3, 2.0], metrics=[["mae"], ["accuracy"]])
        return model

    return Case(make, ([X, WEIGHTS[:, None]], [Y, CLASSES]), by_rows=("amount_loss", "kind_loss"))


def subclassed_with_moving_average():
    def make(keras):
        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.hidden, self.head = keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)

            def call(self, x):
                return self.head(self.hidden(x))

        model = Net()
        model.compile(keras.optimizers.AdamW(0.05, use_ema=True, ema_momentum=0.5), "mse")
        return model

    return Case(make)


def custom_step_that_clips():
    """It has two optimizers too, and a gradient by the inputs, which must stay each worker's."""

    def make(keras):
        class Net(keras.Sequential):
            def train_step(self, data):
                x, y = data
                with tf.GradientTape() as tape:
                    with tf.GradientTape() as inner:
                        inner.watch(x)
                        output = self(x, training=True)
                    slope = inner.gradient(output, x)
                    loss = tf.reduce_mean((output - y) ** 2) + tf.reduce_mean(slope**2)
                weights = self.trainable_weights
                gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, weights), 0.3)
                self.optimizer.apply_gradients(zip(gradients[:2], weights[:2], strict=True))
                self.second.apply_gradients(zip(gradients[2:], weights[2:], strict=True))
                return {"last": loss}

        model = Net([keras.Input((3,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)])
        model.compile(sgd(keras), "mse")
        model.second = keras.optimizers.Adam(0.05)
        return model

    return Case(make)


def run_eagerly():
    def make(keras):
        loss = keras.losses.MeanAbsoluteError(reduction="sum")
        return mlp(keras, loss, sgd(keras), run_eagerly=True, metrics=["mse"])

    return Case(make)


def divided_by_weights():
    def make(keras):
        loss = keras.losses.MeanSquaredError(reduction="mean_with_sample_weight")
        return mlp(keras, loss, sgd(keras))

    return Case(make, (X, Y, WEIGHTS))


def legacy_optimizer():
    return Case(lambda keras: mlp(keras, optimizer=keras.optimizers.legacy.Adam(0.05)))


@pytest.mark.parametrize(
    ("case", "keras"),
    [
        *cases_on_both(
            quick=[regularised_sum, masked_embedding, custom_step_that_clips, run_eagerly],
            slow=[
                row_weights,
                class_weights,
                ignored_class,
                embedding_with_adam,
                several_inputs_and_outputs,
                subclassed_with_moving_average,
            ],
        ),
        pytest.param(divided_by_weights, "keras", marks=pytest.mark.slow),
        pytest.param(legacy_optimizer, "tf_keras", marks=pytest.mark.slow),
    ],
    indirect=["keras"],
)
def test_three_workers_match_stock_keras(workers, case, keras):
    check_case(workers, case(), keras)


@quick_on("keras")
def test_a_dataset_is_split_into_the_same_global_batches(workers, keras):
    def dataset(config, batch_size):
        return tf.data.Dataset.from_tensor_slices((X, CLASSES)).batch(batch_size)

    case = class_weights()
    results = workers.fit(creator(case.make, keras), feed(dataset, BATCH), epochs=2, **case.options)
    assert_as_stock(results, case, keras)
    assert results[0].logged("num_samples") == [ROWS, ROWS]


@quick_on("tf_keras")
def test_workers_that_draw_different_weights_start_from_the_first_one_s(workers, keras):
    def make(keras):
        model = mlp(keras)
        unseeded = np.random.default_rng()
        model.set_weights([unseeded.normal(size=weight.shape) for weight in model.get_weights()])
        return model

    assert_identical(workers.run(creator(make, keras), lambda runner: None))


@quick_on("keras")
def test_a_row_s_weight_covers_every_step_of_its_sequence(keras):
    def make(keras):
        model = keras.Sequential([keras.Input((3, 1)), keras.layers.Identity()])
        model.compile("sgd", "mse")
        return model

    x, y = X[:3, :, None], X[3:6, :, None]  # as many rows as steps, so a wrong axis would fit too
    loss = local_runner(creator(make, keras)).evaluate(feed((x, y, WEIGHTS[:3]), 3), Options())[
        "loss"
    ]
    assert loss == pytest.approx(WEIGHTS[:3] @ ((x - y) ** 2).mean((1, 2)) / 3)

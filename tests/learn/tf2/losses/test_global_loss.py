"""A loss that is not recognised trains on three workers as it does in Keras's own fit."""

import numpy as np
import pytest
import tensorflow as tf

from learn.distributed import global_batch
from learn.errors import ArgumentError
from learn.tf2.data.sources import open_source
from learn.tf2.losses import recognition
from learn.tf2.options import Options
from tests.learn.tf2.libraries import cases_on_both, creator, quick_on
from tests.learn.tf2.models import (
    assert_close,
    in_order,
    mlp,
    regression,
    rmse,
    sentences,
    sgd,
    tagger,
)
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
from tests.learn.tf2.workers import assert_identical, feed, local_runner, spec

FLAGS = (Y > 0).astype("f4")


def summed(y, output):
    return tf.reduce_sum((output - y) ** 2)


def one_layer(keras, loss, width=1, activation=None, **arguments):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(width, activation)])
    model.compile(sgd(keras), loss, **arguments)
    return model


def summed_function():
    return Case(lambda keras: mlp(keras, summed, keras.optimizers.SGD(0.01)), (X[:11], Y[:11]))


def root_of_the_mean():
    return Case(lambda keras: mlp(keras, rmse, sgd(keras), metrics=["mae"]))


def in_batch_negatives():
    def loss(y, output):
        queries, items = tf.split(output, 2, axis=1)
        logits = tf.matmul(queries, items, transpose_b=True)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(tf.shape(y)[0]), logits)

    return Case(lambda keras: one_layer(keras, loss, 4), (X[:8], Y[:8]))


def weighted_rows_in_order():
    return Case(lambda keras: one_layer(keras, in_order), (X, Y, WEIGHTS))


def subclass_with_a_parameter_and_a_penalty():
    def make(keras):
        class Tempered(keras.losses.Loss):
            def call(self, y, output):
                return rmse(y, output) * tf.exp(-scale) + scale + 0.1 * tf.reduce_sum(kernel**2)

        dense = keras.layers.Dense(2, kernel_regularizer=keras.regularizers.L2(0.1))
        scale = dense.add_weight(name="scale", shape=(), initializer="ones")
        model = mlp(keras, Tempered(), sgd(keras), [dense])
        kernel = model.layers[0].kernel
        return model

    return Case(make)


def table_in_the_loss():
    """Its gradient is sparse, and Adam would notice a slice that each worker had sent a part of."""

    def make(keras):
        def loss(y, output):
            return rmse(tf.gather(centres, tf.cast(tf.reshape(y, [-1]), tf.int32)), output)

        dense = keras.layers.Dense(2)
        centres = dense.add_weight(name="centres", shape=(3, 2), initializer="ones")
        centres = centres.value if keras.__name__ == "keras" else centres
        model = keras.Sequential([keras.Input((3,)), dense])
        model.compile(keras.optimizers.Adam(0.05), loss)
        return model

    return Case(make, (X, CLASSES))


def table_in_the_model_and_the_loss():
    """The loss also looks up negatives, which repeat, at random."""

    def make(keras):
        def loss(y, output):
            items = tf.cast(tf.reshape(y, [-1]), tf.int32)
            negatives = keras.random.randint(tf.shape(items), 0, 3, seed=0)
            return rmse(table(items), output) - 0.1 * rmse(table(negatives), output)

        table = keras.layers.Embedding(3, 2)
        model = keras.Sequential([keras.Input((), dtype="int64"), table, keras.layers.Dense(2)])
        model.compile(keras.optimizers.Adam(0.05), loss)
        return model

    return Case(make, (np.roll(CLASSES, 1), CLASSES))


def subclass_with_its_own_dunder_call():
    def make(keras):
        class Root(keras.losses.MeanSquaredError):
            def __call__(self, y_true, y_pred, sample_weight=None):
                return tf.sqrt(super().__call__(y_true, y_pred, sample_weight))

        return one_layer(keras, Root())

    return Case(make, (X, Y, WEIGHTS))


def masked_tokens():
    def make(keras):
        layers = [keras.layers.Embedding(12, 3, mask_zero=True), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,), dtype="int64"), *layers])
        model.compile(
            sgd(keras), lambda y, output: (output - y - tf.reduce_mean(output))[..., 0] ** 2
        )
        return model

    return Case(make, (TOKENS, np.random.default_rng(0).normal(size=(ROWS, 4, 1)).astype("f4")))


def saturated_sigmoid():
    """Keras's cross-entropy reads the logits behind the sigmoid, or its gradient would vanish."""

    def make(keras):
        def loss(y, output):
            return tf.sqrt(tf.reduce_mean(keras.losses.binary_crossentropy(y, output)))

        return one_layer(keras, loss, activation="sigmoid")

    return Case(make, (X * 50, FLAGS))


def outputs_in_a_dict():
    def make(keras):
        x = keras.Input((3,))
        hidden = keras.layers.Dense(4, "tanh")(x)
        amount = keras.layers.Dense(1, name="amount")(hidden)
        kind = keras.layers.Dense(3, "softmax", name="kind")(hidden)
        model = keras.Model(x, {"amount": amount, "kind": kind})
        losses = {
            "amount": rmse,
            "kind": keras.losses.SparseCategoricalCrossentropy(ignore_class=2),
        }
        model.compile(sgd(keras), losses, loss_weights={"amount": 0.3, "kind": 2.0})
        return model

    return Case(make, (X, {"amount": Y, "kind": CLASSES}), by_rows=("amount_loss", "kind_loss"))


def outputs_in_a_list():
    def make(keras):
        x = keras.Input((3,))
        model = keras.Model(x, [keras.layers.Dense(1, name=name)(x) for name in "abc"])
        model.compile(sgd(keras), [in_order, keras.losses.Huber(reduction="sum"), rmse])
        return model

    return Case(make, (X, [Y, -Y, FLAGS]), by_rows=("a_loss", "b_loss", "c_loss"))


def own_compute_loss():
    def make(keras):
        class Net(keras.Sequential):
            def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, **_):
                self.seen.update_state(y)
                compiled = super().compute_loss(x, y, y_pred, sample_weight)
                return tf.sqrt(compiled) + rmse(x[:, :1], y_pred)

        model = Net([keras.Input((3,)), keras.layers.Dense(1)])
        model.seen = keras.metrics.Sum(name="seen")
        model.compile(sgd(keras), "mse")
        return model

    return Case(make)


def eagerly():
    return Case(lambda keras: one_layer(keras, in_order, run_eagerly=True))


def declared_sum():
    def loss(y, output):
        return summed(y, output) / 10

    loss.reduction = "sum"
    return Case(lambda keras: one_layer(keras, loss))


def dice():
    return Case(lambda k: one_layer(k, k.losses.Dice(), activation="sigmoid"), (X, FLAGS))


def tversky():
    return Case(lambda keras: one_layer(keras, "tversky", activation="sigmoid"), (X, FLAGS))


def circle():
    def make(keras):
        layers = [keras.layers.Dense(3), keras.layers.UnitNormalization()]
        model = keras.Sequential([keras.Input((3,)), *layers])
        model.compile(sgd(keras), keras.losses.Circle(gamma=2.0))
        return model

    return Case(make, (X[:14], np.arange(14) % 2))


def unreduced():
    return Case(lambda keras: one_layer(keras, keras.losses.Huber(reduction="none")))


@pytest.mark.parametrize(
    ("case", "keras"),
    [
        *cases_on_both(
            quick=[own_compute_loss, weighted_rows_in_order],
            slow=[
                summed_function,
                root_of_the_mean,
                in_batch_negatives,
                subclass_with_a_parameter_and_a_penalty,
                subclass_with_its_own_dunder_call,
                table_in_the_loss,
                masked_tokens,
                saturated_sigmoid,
                outputs_in_a_dict,
                outputs_in_a_list,
                eagerly,
                declared_sum,
            ],
        ),
        *(
            pytest.param(c, "keras", marks=pytest.mark.slow)
            for c in (table_in_the_model_and_the_loss, dice, tversky, circle, unreduced)
        ),
    ],
    indirect=["keras"],
)
def test_a_custom_loss_on_three_workers_matches_stock_keras(workers, case, keras):
    check_case(workers, case(), keras)


@pytest.mark.slow
def test_a_dataset_s_rows_reach_the_loss_in_their_order(workers, keras):
    def dataset(config, batch_size):
        return tf.data.Dataset.from_tensor_slices((X, Y, WEIGHTS)).batch(batch_size)

    case = weighted_rows_in_order()
    results = workers.fit(creator(case.make, keras), feed(dataset, BATCH), epochs=2)
    assert_as_stock(results, case, keras)


def random_loss(keras, source):
    def draw(rows):
        if source == "keras.random":
            return keras.random.uniform([rows, 1])
        if source == "backend":  # It takes the operation's seed from NumPy.
            return keras.backend.random_uniform([rows, 1])
        if source == "generator":
            return keras.random.uniform([rows, 1], seed=dense.generator)
        return tf.random.uniform([rows, 1])

    def loss(y, output):
        return rmse(y * draw(tf.shape(y)[0]), output)

    dense = keras.layers.Dense(1)
    dense.generator = keras.random.SeedGenerator(1) if source == "generator" else None
    model = keras.Sequential([keras.Input((3,)), dense])
    model.compile(sgd(keras), loss, run_eagerly=source == "eager")
    return model


@pytest.mark.parametrize(
    ("source", "keras"),
    [
        ("tf.random", "keras"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("keras.random", "keras"),
                ("generator", "keras"),
                ("backend", "tf_keras"),
                ("eager", "tf_keras"),
            ]
        ),
    ],
    indirect=["keras"],
)
def test_a_loss_draws_the_same_numbers_on_any_number_of_workers(workers, keras, source):
    make, data = creator(lambda keras: random_loss(keras, source), keras), feed((X, Y), BATCH)
    runner = local_runner(make)
    history = runner.fit(data, data, Options(epochs=range(2)))
    results = workers.fit(make, data, data, epochs=2)
    assert_close(results[0].weights, runner.model.get_weights())
    assert_close(results[0].logged("val_loss"), [logs["val_loss"] for logs in history])

    # Two batches with the same rows get other draws.
    same = np.ones((2, 3), "f4"), np.ones((2, 1), "f4")
    first, both = (runner.evaluate(feed(same, 1), Options(steps=n))["loss"] for n in (1, 2))
    assert first != pytest.approx(both)


@quick_on("keras")
def test_a_transform_pads_the_global_batch_with_the_same_draws_everywhere(workers, keras):
    runner = local_runner(creator(tagger, keras))
    source = open_source(runner.state, sentences(4), training=True)
    model, made = runner.model, [next(source.epoch(epoch)).batch for epoch in range(4)]
    assert len({np.min(words) for words, _ in made}) > 1
    for words, tags in made:
        model.train_on_batch(words, tags)
    results = workers.fit(creator(tagger, keras), sentences(4), epochs=4)
    assert_close(results[0].weights, model.get_weights())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["table", "dataset"])
def test_accumulated_parts_are_runs_of_the_global_batch(workers, keras, kind):
    x, y = regression(17)  # Steps of 12 and 5 rows have parts of 4, 4 and 4, and of 4 and 1.

    def make(keras):
        return mlp(keras, in_order, keras.optimizers.SGD(0.1), metrics=["mae"])

    def dataset(config, batch_size):
        return tf.data.Dataset.from_tensor_slices((x, y)).batch(batch_size)

    model, total, errors = local_runner(creator(make, keras)).model, 0.0, 0.0
    for step in np.split(np.arange(17), [12]):
        with tf.GradientTape() as tape:
            parts = np.split(step, range(4, len(step), 4))
            loss = sum(tf.reduce_sum(in_order(y[p], model(x[p]))) for p in parts) / len(step)
        total, errors = total + loss * len(step), errors + np.abs(model(x[step]) - y[step]).sum()
        for weight, gradient in zip(model.weights, tape.gradient(loss, model.weights), strict=True):
            weight.assign_sub(0.1 * gradient)

    accumulating = spec(make, keras, accumulate_steps=3)
    data = feed((x, y) if kind == "table" else dataset, 12)
    results, runner = workers.fit(accumulating, data), local_runner(accumulating)
    [logs] = runner.fit(data, None, Options())
    assert_identical(results)
    for weights, found in ((results[0].weights, results[0].value[0]), (runner.model.weights, logs)):
        assert_close(weights, model.get_weights())
        assert_close([found["loss"], found["mae"]], [total / 17, errors / 17])


@pytest.mark.slow
def test_the_validation_loss_is_the_mean_over_global_batches_by_rows(workers, keras):
    make = creator(lambda keras: mlp(keras, rmse), keras)
    errors = np.split((local_runner(make).model(X).numpy() - Y) ** 2, [7, 14])
    expected = sum(len(batch) * np.sqrt(batch.mean()) for batch in errors) / ROWS
    assert workers.evaluate(make, feed((X, Y), 7))["loss"] == pytest.approx(expected, rel=1e-5)


def test_only_a_reduction_that_the_user_sets_opts_in(keras):
    class Own(keras.losses.Loss):
        def call(self, y, output):
            return (y - output) ** 2

    class Declared(Own):
        reduction = "mean"

    class Renamed(keras.losses.Huber):
        pass

    cosine = keras.losses.CosineSimilarity
    fast = ["mse", keras.losses.get("mse"), Renamed(), cosine(), Own(reduction="sum"), Declared()]
    assert all(map(recognition.is_recognised, fast))
    assert not any(map(recognition.is_recognised, [rmse, Own(), cosine(axis=0), "dice"]))


def fit_within(limit, data):
    def fit(runner):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(global_batch, "MAX_BYTES", limit)
            return runner.fit(feed(data, BATCH), None, Options(epochs=range(2)))

    return fit


@pytest.mark.slow
def test_large_outputs_are_refused_until_the_loss_declares_its_reduction(workers, keras):
    def make(keras, reduction=None):
        def loss(y, output):
            return tf.reduce_mean((output - y) ** 2)

        loss.reduction = reduction
        return one_layer(keras, loss)

    fit = fit_within(16, (X, Y))
    with pytest.raises(ArgumentError, match=r'the limit is .*reduction = "mean" or "sum"'):
        workers.run(creator(make, keras), fit)
    case = Case(lambda keras: make(keras, "mean"))
    assert_as_stock(workers.run(creator(case.make, keras), fit), case, keras)


@pytest.mark.slow
def test_a_recognised_loss_beside_another_gathers_nothing(workers, keras):
    def make(keras):
        x = keras.Input((3,))
        model = keras.Model(x, [keras.layers.Dense(width)(x) for width in (1, 100)])
        model.compile(sgd(keras), [rmse, "mse"])
        return model

    case = Case(make, (X, [Y, Y.repeat(100, 1)]), by_rows=("dense_loss", "dense_1_loss"))
    results = workers.run(creator(make, keras), fit_within(200, case.data))
    assert_as_stock(results, case, keras)


@quick_on("tf_keras")
def test_an_output_without_a_row_axis_is_refused_on_several_workers(workers, keras):
    def make(keras):
        class Net(keras.Sequential):
            def call(self, x):
                return tf.reshape(self.layers[0](x), [1, -1])

        model = Net([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("sgd", lambda y, output: tf.reduce_max(output))
        return model

    with pytest.raises(ArgumentError, match=r"first axis is not the rows.*reduction"):
        workers.fit(creator(make, keras), feed((X, Y), 9))
    assert local_runner(creator(make, keras)).fit(feed((X, Y), 9), None, Options())[0]["loss"]

"""Losses that broadcast are refused, and metrics are given probabilities in place of logits."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit, softmax
from sklearn import metrics as sk

from learn.errors import ArgumentError
from learn.tf2.metrics.logits import outputs_logits
from learn.tf2.options import Options
from tests.learn.tf2.workers import alone, creator, feed, on

RANDOM = np.random.default_rng(0)
LOGITS = np.r_[RANDOM.uniform(0.05, 0.45, 8), RANDOM.normal(size=21) * 2].astype("f4")[:, None]
Y = (LOGITS + RANDOM.normal(size=LOGITS.shape) > 0).astype("f4")


def identity(keras, loss, metrics=None, *, width=1, activation="linear", **arguments):
    model = keras.Sequential([keras.Input((width,)), keras.layers.Activation(activation)])
    model.compile("sgd", loss, metrics=metrics, **arguments)
    return model


def evaluate(make, keras, data=(LOGITS, Y)):
    return alone(creator(make, keras)).evaluate(feed(data, 8), Options())


@pytest.mark.parametrize("eagerly", [False, True])
@pytest.mark.parametrize("inner", [lambda f: f, tf.function], ids=["plain", "tf.function"])
@on("keras")
def test_a_loss_that_broadcasts_is_refused(keras, eagerly, inner):
    def make(keras):
        @inner
        def loss(y, output):
            return tf.reduce_mean((y - tf.squeeze(output)) ** 2)

        return identity(keras, loss, run_eagerly=eagerly)

    with pytest.raises(ArgumentError, match=r"broadcast to \(rows, rows\)"):
        evaluate(make, keras)


@pytest.mark.parametrize("keras", ["keras"], indirect=True)  # tf_keras adds the labels' axis itself
def test_so_is_a_loss_class_whose_labels_come_from_a_data_creator(keras):
    def make(keras):
        class Squared(keras.losses.Loss):
            def call(self, y, output):
                return (y - output) ** 2

        return identity(keras, Squared())

    def rows(config, batch_size):
        return tf.data.Dataset.from_tensor_slices((LOGITS, Y[:, 0])).batch(batch_size)

    with pytest.raises(ArgumentError, match=r"broadcast to \(rows, rows\)"):
        evaluate(make, keras, rows)


@pytest.mark.parametrize(("form", "expected"), [("stock", True), ("sigmoid", False)])
def test_a_model_tells_whether_it_outputs_logits(keras, form, expected):
    assert outputs_logits(binary(keras, form)) is expected
    assert not outputs_logits(identity(keras, "binary_crossentropy"))


def test_a_ranking_loss_may_compare_all_pairs(keras):
    def ranking(y, output):
        return tf.reduce_mean(tf.abs(output - output[:, 0]) * tf.abs(y - y[:, 0]), axis=1)

    x, y = LOGITS[8:16], Y[8:16]
    logs = evaluate(lambda keras: identity(keras, ranking), keras, (x, y))
    assert logs["loss"] == pytest.approx(np.mean(np.abs(x - x.T) * np.abs(y - y.T)))


def binary(keras, form):
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    if form == "function":

        def loss(y, output):
            return keras.losses.binary_crossentropy(y, output, from_logits=True)

    metrics = [
        "accuracy",
        keras.metrics.Precision(name="precision"),
        keras.metrics.Recall(thresholds=0.7, name="recall"),
        keras.metrics.AUC(5000, name="auc"),
        keras.metrics.BinaryCrossentropy(name="entropy"),
    ]
    if form != "sigmoid":
        metrics += [keras.metrics.BinaryAccuracy("at_zero", threshold=0.0)]
        metrics += [keras.metrics.AUC(5000, name="told", from_logits=True)]
    activation = "sigmoid" if form == "sigmoid" else "linear"
    return identity(keras, loss, metrics, activation=activation, run_eagerly=form == "eager")


def assert_binary(logs):
    chances = expit(LOGITS.astype(float))
    accuracy, area = sk.accuracy_score(Y, LOGITS > 0), sk.roc_auc_score(Y, LOGITS)
    assert accuracy != sk.accuracy_score(Y, LOGITS > 0.5)
    expected = {
        "accuracy": accuracy,
        "at_zero": accuracy,
        "precision": sk.precision_score(Y, LOGITS > 0),
        "recall": sk.recall_score(Y, chances > 0.7),
        "auc": area,
        "told": area,
        "entropy": sk.log_loss(Y, chances),
        "loss": sk.log_loss(Y, chances),
    }
    assert len(logs) >= 6
    assert logs == pytest.approx({name: expected[name] for name in logs}, rel=1e-4)


@pytest.mark.filterwarnings("ignore:.*does not represent logits")
@pytest.mark.parametrize("form", ["stock", "function", "eager", "sigmoid"])
def test_metrics_read_logits_as_the_loss_does(keras, form):
    assert_binary(evaluate(lambda keras: binary(keras, form), keras))


@on("keras")
def test_also_on_several_workers(team, keras):
    make = creator(lambda keras: binary(keras, "function"), keras)
    assert_binary(team.evaluate(make, feed((LOGITS, Y), 8)))


def test_margins_are_cut_at_zero(keras):
    logs = evaluate(lambda keras: identity(keras, "hinge", ["accuracy"]), keras)
    assert logs["accuracy"] == pytest.approx(sk.accuracy_score(Y, LOGITS > 0))


@on("keras")
def test_class_logits_go_through_a_softmax(keras):
    def make(keras):
        loss = keras.losses.CategoricalCrossentropy(from_logits=True)
        return identity(keras, loss, ["accuracy", keras.metrics.Recall(name="recall")], width=3)

    logits, y = RANDOM.normal(size=(29, 3)).astype("f4") * 2, np.eye(3)[np.arange(29) % 3]
    logs = evaluate(make, keras, (logits, y))
    assert logs["accuracy"] == pytest.approx(np.mean(logits.argmax(1) == y.argmax(1)))
    recall = sk.recall_score(y, softmax(logits, 1) > 0.5, average="micro")
    assert logs["recall"] == pytest.approx(recall)


@on("tf_keras")
def test_only_the_output_with_logits_is_converted(keras):
    def make(keras):
        x = keras.Input((1,))
        model = keras.Model(x, [keras.layers.Rescaling(1.0, name=name)(x) for name in "ab"])
        losses = [keras.losses.BinaryCrossentropy(from_logits=True), "mse"]
        model.compile("sgd", losses, metrics=[["accuracy"], ["accuracy"]])
        return model

    logs = evaluate(make, keras, (LOGITS, [Y, Y]))
    assert logs["a_accuracy"] == pytest.approx(sk.accuracy_score(Y, LOGITS > 0))
    assert logs["b_accuracy"] == pytest.approx(sk.accuracy_score(Y, LOGITS > 0.5))

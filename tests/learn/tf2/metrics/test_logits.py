"""Stock metrics that expect probabilities get them when the model outputs logits."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as sk

from learn.tf2.metrics.logits import outputs_logits
from learn.tf2.options import Options
from tests.learn.tf2.libraries import creator, quick_on
from tests.learn.tf2.workers import feed, local_runner

RANDOM = np.random.default_rng(0)
LOGITS = np.r_[RANDOM.uniform(0.05, 0.45, 8), RANDOM.normal(size=21) * 2].astype("f4")[:, None]
Y = (LOGITS + RANDOM.normal(size=LOGITS.shape) > 0).astype("f4")


def identity(keras, loss, metrics=None, *, width=1, activation="linear", **arguments):
    model = keras.Sequential([keras.Input((width,)), keras.layers.Activation(activation)])
    model.compile("sgd", loss, metrics=metrics, **arguments)
    return model


def evaluate(make, keras, data=(LOGITS, Y)):
    return local_runner(creator(make, keras)).evaluate(feed(data, 8), Options())


@pytest.mark.parametrize(("form", "expected"), [("stock", True), ("sigmoid", False)])
def test_a_model_tells_whether_it_outputs_logits(keras, form, expected):
    assert outputs_logits(binary(keras, form)) is expected
    assert not outputs_logits(identity(keras, "binary_crossentropy"))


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


@quick_on("keras")
@pytest.mark.filterwarnings("ignore:.*does not represent logits")
@pytest.mark.parametrize("form", ["stock", "function", "eager", "sigmoid"])
def test_metrics_read_logits_as_the_loss_does(keras, form):
    assert_binary(evaluate(lambda keras: binary(keras, form), keras))


@pytest.mark.slow
def test_metrics_read_logits_on_several_workers(workers, keras):
    make = creator(lambda keras: binary(keras, "function"), keras)
    assert_binary(workers.evaluate(make, feed((LOGITS, Y), 8)))


def test_margins_are_cut_at_zero(keras):
    logs = evaluate(lambda keras: identity(keras, "hinge", ["accuracy"]), keras)
    assert logs["accuracy"] == pytest.approx(sk.accuracy_score(Y, LOGITS > 0))


@quick_on("keras")
def test_class_logits_go_through_a_softmax(keras):
    def make(keras):
        loss = keras.losses.CategoricalCrossentropy(from_logits=True)
        return identity(keras, loss, ["accuracy", keras.metrics.Recall(name="recall")], width=3)

    logits, y = RANDOM.normal(size=(29, 3)).astype("f4") * 2, np.eye(3)[np.arange(29) % 3]
    logs = evaluate(make, keras, (logits, y))
    assert logs["accuracy"] == pytest.approx(np.mean(logits.argmax(1) == y.argmax(1)))
    recall = sk.recall_score(y, softmax(logits, 1) > 0.5, average="micro")
    assert logs["recall"] == pytest.approx(recall)


@quick_on("tf_keras")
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

"""A plain function among the metrics gets all rows in an evaluation, and global batches in fit."""

import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics as sk

from learn import metric_memory
from learn.errors import DataError
from learn.tf2.options import Options
from orca.learn.tf2._framework import STATE_FORMAT
from tests.learn.tf2.losses.test_global_loss import SENTENCES, in_order, rmse, sentences, tagger
from tests.learn.tf2.workers import alone, creator, feed, mlp, on, regression
from tests.learn.trails import EVERY_STEP, attempts, timeless

X, Y = regression(41)


def drift(y, output):
    return tf.reduce_mean(in_order(y, output))


def frozen(keras, metrics=(rmse, drift, in_order), **arguments):
    return mlp(keras, optimizer=keras.optimizers.SGD(0.0), metrics=list(metrics), **arguments)


def by_batches(function, outputs):
    batches = np.split(np.arange(41), range(4, 41, 4))
    return sum(len(rows) * np.mean(function(Y[rows], outputs[rows])) for rows in batches) / 41


@pytest.mark.parametrize("eagerly", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_validation_is_over_all_rows_and_training_over_global_batches(team, keras, eagerly):
    make, data = creator(lambda keras: frozen(keras, run_eagerly=eagerly), keras), feed((X, Y), 4)
    runner = alone(make)
    outputs = runner.model(X).numpy()
    expected = {
        "val_rmse": sk.root_mean_squared_error(Y, outputs),
        "val_drift": float(drift(Y, outputs)),
        "val_in_order": by_batches(in_order, outputs),
        "rmse": by_batches(rmse, outputs),
        "in_order": by_batches(in_order, outputs),
    }
    assert expected["rmse"] != pytest.approx(expected["val_rmse"], rel=1e-2)
    histories = [result.value for result in team.fit(make, data, data, epochs=2)]
    for history in (*histories, runner.fit(data, data, Options(epochs=range(2)))):
        for logs in history:
            assert {name: logs[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@on("keras")
def test_also_in_a_step_of_the_model_s_own(team, keras):
    def make(keras):
        traced = tf.function

        class Net(keras.Sequential):
            @traced
            def test_step(self, data):
                return self.compute_metrics(*data, self(data[0]), None)

        model = Net([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", metrics=[rmse])
        return model

    expected = sk.root_mean_squared_error(Y, alone(creator(make, keras)).model(X))
    logs = team.evaluate(creator(make, keras), feed((X, Y), 4))
    assert logs["rmse"] == pytest.approx(expected, rel=1e-5)


@on("tf_keras")
def test_also_in_a_model_that_is_compiled_with_xla(keras):
    runner = alone(creator(lambda keras: frozen(keras, [rmse], jit_compile=True), keras))
    expected = sk.root_mean_squared_error(Y, runner.model(X))
    assert runner.evaluate(feed((X, Y), 4), Options())["rmse"] == pytest.approx(expected, rel=1e-5)


@on("keras")
def test_batches_of_unlike_lengths_are_joined_by_tokens_or_refused(team, keras):
    def padding(tags, logits):
        return tf.reduce_mean(tf.cast(tags == -100, tf.float32))

    def first_tag(tags, logits):
        return tf.reduce_mean(tf.cast(tags[:, 0], tf.float32))

    logs = team.evaluate(creator(lambda k: tagger(k, metrics=[padding]), keras), sentences(2))
    tokens = 2 * 6 + 2 * 3
    assert logs["padding"] == pytest.approx(1 - SENTENCES["words"].map(len).sum() / tokens)
    runner = alone(creator(lambda keras: tagger(keras, metrics=[first_tag]), keras))
    with pytest.raises(DataError, match=r"'first_tag'.*lengths differ between batches"):
        runner.evaluate(sentences(2), Options())


@on("tf_keras")
def test_too_many_rows_are_refused_unless_the_function_is_declared_a_mean(keras, monkeypatch):
    def mae(y, output):
        return tf.reduce_mean(tf.abs(y - output))

    monkeypatch.setattr(metric_memory, "MAX_BYTES", 200)
    make = creator(lambda keras: frozen(keras, [mae]), keras)
    with pytest.raises(DataError, match="'mae' needs the predictions and labels of all rows"):
        alone(make).evaluate(feed((X, Y), 4), Options())
    mae.reduction = "mean"
    runner = alone(make)
    expected = sk.mean_absolute_error(Y, runner.model(X))
    assert runner.evaluate(feed((X, Y), 4), Options())["mae"] == pytest.approx(expected, rel=1e-5)


@on("tf_keras")
def test_one_worker_finishes_an_epoch_of_three_with_the_same_logs(team, keras):
    make, data = creator(lambda k: mlp(k, rmse, metrics=[drift, in_order]), keras), feed((X, Y), 8)
    whole = team.fit(make, data, data, resume_point=EVERY_STEP)[0]
    resume_point = attempts(whole.sent, STATE_FORMAT)[0, 3]
    [logs] = alone(make).fit(data, data, Options(), resume_point)
    assert timeless(logs) == pytest.approx(timeless(whole.value[0]), rel=1e-4)

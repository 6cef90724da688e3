"""A plain function among the metrics gets all rows in an evaluation, and global batches in fit."""

import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics as sk

from learn import metric_memory
from learn.errors import DataError
from learn.tf2.options import Options
from orca.learn.tf2._framework import STATE_FORMAT
from tests.learn.resume_points import EVERY_STEP, attempts, timeless
from tests.learn.tf2.libraries import creator, quick_on
from tests.learn.tf2.models import SENTENCES, in_order, mlp, regression, rmse, sentences, tagger
from tests.learn.tf2.workers import feed, local_runner

X, Y = regression(41)


def drift(y, output):
    return tf.reduce_mean(in_order(y, output))


def frozen(keras, metrics=(rmse, drift, in_order), **arguments):
    return mlp(keras, optimizer=keras.optimizers.SGD(0.0), metrics=list(metrics), **arguments)


def by_batches(function, outputs):
    batches = np.split(np.arange(41), range(4, 41, 4))
    return sum(len(rows) * np.mean(function(Y[rows], outputs[rows])) for rows in batches) / 41


@quick_on("keras")
@pytest.mark.parametrize("eagerly", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_validation_is_over_all_rows_and_training_over_global_batches(workers, keras, eagerly):
    make, data = creator(lambda keras: frozen(keras, run_eagerly=eagerly), keras), feed((X, Y), 4)
    runner = local_runner(make)
    outputs = runner.model(X).numpy()
    expected = {
        "val_rmse": sk.root_mean_squared_error(Y, outputs),
        "val_drift": float(drift(Y, outputs)),
        "val_in_order": by_batches(in_order, outputs),
        "rmse": by_batches(rmse, outputs),
        "in_order": by_batches(in_order, outputs),
    }
    assert expected["rmse"] != pytest.approx(expected["val_rmse"], rel=1e-2)
    histories = [result.value for result in workers.fit(make, data, data, epochs=2)]
    for history in (*histories, runner.fit(data, data, Options(epochs=range(2)))):
        for logs in history:
            assert {name: logs[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_function_metric_in_a_custom_step_gets_all_rows(workers, keras):
    def make(keras):
        traced = tf.function

        class Net(keras.Sequential):
            @traced
            def test_step(self, data):
                return self.compute_metrics(*data, self(data[0]), None)

        model = Net([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", metrics=[rmse])
        return model

    expected = sk.root_mean_squared_error(Y, local_runner(creator(make, keras)).model(X))
    logs = workers.evaluate(creator(make, keras), feed((X, Y), 4))
    assert logs["rmse"] == pytest.approx(expected, rel=1e-5)


@quick_on("tf_keras")
def test_a_function_metric_in_an_xla_model_gets_all_rows(keras):
    runner = local_runner(creator(lambda keras: frozen(keras, [rmse], jit_compile=True), keras))
    expected = sk.root_mean_squared_error(Y, runner.model(X))
    assert runner.evaluate(feed((X, Y), 4), Options())["rmse"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_batches_of_unlike_lengths_are_joined_by_tokens_or_refused(workers, keras):
    def padding(tags, logits):
        return tf.reduce_mean(tf.cast(tags == -100, tf.float32))

    def first_tag(tags, logits):
        return tf.reduce_mean(tf.cast(tags[:, 0], tf.float32))

    logs = workers.evaluate(creator(lambda k: tagger(k, metrics=[padding]), keras), sentences(2))
    tokens = 2 * 6 + 2 * 3
    assert logs["padding"] == pytest.approx(1 - SENTENCES["words"].map(len).sum() / tokens)
    runner = local_runner(creator(lambda keras: tagger(keras, metrics=[first_tag]), keras))
    with pytest.raises(DataError, match=r"'first_tag'.*lengths differ between batches"):
        runner.evaluate(sentences(2), Options())


@quick_on("tf_keras")
def test_too_many_rows_are_refused_unless_the_function_is_declared_a_mean(keras, monkeypatch):
    def mae(y, output):
        return tf.reduce_mean(tf.abs(y - output))

    monkeypatch.setattr(metric_memory, "MAX_BYTES", 200)
    make = creator(lambda keras: frozen(keras, [mae]), keras)
    with pytest.raises(DataError, match="'mae' needs the predictions and labels of all rows"):
        local_runner(make).evaluate(feed((X, Y), 4), Options())
    mae.reduction = "mean"
    runner = local_runner(make)
    expected = sk.mean_absolute_error(Y, runner.model(X))
    assert runner.evaluate(feed((X, Y), 4), Options())["mae"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_one_worker_finishes_an_epoch_of_three_with_the_same_logs(workers, keras):
    make, data = creator(lambda k: mlp(k, rmse, metrics=[drift, in_order]), keras), feed((X, Y), 8)
    whole = workers.fit(make, data, data, resume_point=EVERY_STEP)[0]
    resume_point = attempts(whole.sent, STATE_FORMAT)[0, 3]
    [logs] = local_runner(make).fit(data, data, Options(), resume_point)
    assert timeless(logs) == pytest.approx(timeless(whole.value[0]), rel=1e-4)

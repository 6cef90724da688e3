"""The default strategy and that of backend="tf2" train alike, and survive or report a failure."""

import os
import signal
from contextlib import closing

import numpy as np
import psutil
import pytest
import tensorflow as tf

from learn.errors import ArgumentError, PeerError
from learn.tf2 import strategy as strategies
from learn.tf2.adapters.library import keras_of
from learn.tf2.options import Options
from tests.learn.tf2.libraries import creator, only_on, quick_on
from tests.learn.tf2.models import assert_close, mlp, regression
from tests.learn.tf2.workers import Workers, assert_identical, feed, local_runner

X, Y = regression(6)


def listening(runner):
    runner.fit(feed((X, Y), 4), None, Options())
    return [s.laddr.ip for s in psutil.Process().net_connections() if s.status == "LISTEN"]


def embedding(keras):
    layers = keras.layers
    model = keras.Sequential([keras.Input((2,), dtype="int32"), layers.Embedding(9, 1)])
    model.add(layers.Flatten())
    model.compile("adam", "mse")
    return model


@quick_on("keras")
def test_the_default_listens_nowhere_after_a_fit(workers, keras):
    assert [result.value for result in workers.run(creator(mlp, keras), listening)] == [[], [], []]


@quick_on("keras")
def test_a_worker_s_error_frees_its_peers_and_the_processes_can_train_again(workers, keras):
    def fit(runner):
        def fail(batch, logs):
            if (os.environ["RANK"], batch) == ("1", 1):
                raise KeyError("the user's bug")

        keras = keras_of(runner.model)
        failing = keras.callbacks.LambdaCallback(on_train_batch_begin=fail)
        return runner.fit(feed((X, Y), 3), None, Options(callbacks=(failing,)))

    outcomes = workers.outcomes(creator(mlp, keras), fit)
    assert [type(outcome) for outcome in outcomes] == [PeerError, KeyError, PeerError]
    assert_identical(workers.fit(creator(mlp, keras), feed((X, Y), 3)))


@quick_on("keras")
@pytest.mark.parametrize("run_eagerly", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_gradient_of_the_exchanged_gradients_is_refused(workers, keras, run_eagerly):
    def make(keras):
        class Net(keras.Sequential):
            def train_step(self, data):
                with tf.GradientTape() as outer:
                    with tf.GradientTape() as inner:
                        loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
                    loss += tf.linalg.global_norm(inner.gradient(loss, self.trainable_weights))
                gradients = outer.gradient(loss, self.trainable_weights)
                self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
                return {}

        model = Net([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", run_eagerly=run_eagerly)
        return model

    with pytest.raises(ArgumentError, match="differentiates a value that was summed"):
        workers.fit(creator(make, keras), feed((X, Y), 6))


@pytest.mark.slow
@only_on("keras")
@pytest.mark.parametrize(
    "strategy", [strategies.DistributedStrategy, strategies.MultiWorkerStrategy]
)
def test_a_pair_trains_as_one_process_and_blames_a_peer_that_dies(keras, strategy):
    def fit(runner):
        def die(batch, logs):
            if runner.state.strategy.worker_info.rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)

        keras = keras_of(runner.model)
        dying = keras.callbacks.LambdaCallback(on_train_batch_begin=die)
        return runner.fit(feed((X, Y), 6), None, Options(callbacks=(dying,)))

    has_server = strategy is strategies.MultiWorkerStrategy
    ids = np.random.default_rng(0).integers(9, size=(6, 2), dtype="int32")
    with closing(Workers(2, strategy)) as pair:
        for make, data in ((mlp, (X, Y)), (embedding, (ids, X[:, :2]))):
            results = pair.fit(creator(make, keras), feed(data, 5), epochs=2)
            single = local_runner(creator(make, keras))
            single.fit(feed(data, 5), None, Options(epochs=range(2)))
            assert_identical(results)
            assert_close(results[0].weights, single.model.get_weights())
        assert bool(pair.run(creator(mlp, keras), listening)[0].value) == has_server
        dead, survivor = pair.outcomes(creator(mlp, keras), fit)
    assert isinstance(dead, EOFError)
    assert isinstance(survivor, PeerError)
    assert survivor.is_cluster_broken == has_server

"""Random layers draw other numbers in each epoch and on each worker."""

import tensorflow as tf

from learn.state.snapshot import Snapshot
from learn.tf2.options import Options
from tests.learn.tf2.libraries import creator, quick_on
from tests.learn.tf2.models import mlp, regression
from tests.learn.tf2.workers import feed, local_runner

X, Y = regression(15)


def test_dropout_draws_anew_each_epoch_and_resumes(keras):
    def make(keras):
        return mlp(keras, optimizer=keras.optimizers.SGD(0.0), middle=[keras.layers.Dropout(0.5)])

    def losses(snapshot, epochs):
        runner = local_runner(creator(make, keras), snapshot)
        return [
            e["loss"] for e in runner.fit(feed((X, Y), 15), None, Options(epochs=range(epochs)))
        ]

    straight = losses(Snapshot(seed=0), 3)
    assert len(set(straight)) == 3
    assert losses(Snapshot(seed=0, epoch=2), 1) == straight[2:]


@quick_on("tf_keras")
def test_each_worker_draws_its_own_noise(workers, keras):
    def make(keras):
        class Net(keras.Sequential):
            def test_step(self, data):
                return {"raw": tf.random.uniform(()), "layer": self(tf.ones((1, 3)), training=True)}

        model = Net([keras.Input((3,)), keras.layers.GaussianNoise(1.0)])
        model.compile("sgd", "mse")
        return model

    def draw(runner):
        data = (tf.constant(X), tf.constant(Y))
        runner.state.prepare_steps("test", data, seed=runner.state.strategy.worker_info.rank)
        logs, _ = runner.state.steps.run("test", data, len(X), wants_stop=False)
        return float(logs["raw"]), float(logs["layer"][0, 0])

    draws = [result.value for result in workers.run(creator(make, keras), draw)]
    assert len({number for pair in draws for number in pair}) == 6

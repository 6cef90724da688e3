"""Random stacks of stock layers, losses and optimizers train as they do in a plain loop."""

from contextlib import closing

import numpy as np
import pytest
import tensorflow as tf

from learn.tf2.options import Options
from learn.tf2.strategy import MultiWorkerStrategy
from tests.learn.tf2.libraries import LIBRARIES, creator, only_on
from tests.learn.tf2.workers import Workers, assert_identical, feed, local_runner

pytestmark = pytest.mark.slow

WIDTH = 4
# Each takes and gives (rows, WIDTH). A bias before BatchNorm would get a gradient of pure rounding.
BLOCKS = {
    "dense": lambda k: [k.layers.Dense(WIDTH, "tanh")],
    "regularised": lambda k: [
        k.layers.Dense(WIDTH, "tanh", kernel_regularizer="l2", activity_regularizer="l1")
    ],
    "batch norm": lambda k: [
        k.layers.Dense(WIDTH, use_bias=False),
        k.layers.BatchNormalization(momentum=0.5, epsilon=0.1),
        k.layers.Activation("tanh"),
    ],
    "layer norm": lambda k: [k.layers.LayerNormalization(epsilon=0.1), k.layers.Activation("tanh")],
    "convolution": lambda k: [
        k.layers.Reshape((WIDTH, 1)),
        k.layers.Conv1D(WIDTH, 2, use_bias=False),
        k.layers.BatchNormalization(epsilon=0.1),
        k.layers.Activation("tanh"),
        k.layers.GlobalAveragePooling1D(),
    ],
    "recurrent": lambda k: [k.layers.Reshape((2, 2)), k.layers.SimpleRNN(WIDTH)],
}


def pairwise_ranking(y, output):
    wins = tf.cast(y[:, None, 0] > y[None, :, 0], output.dtype)
    losses = tf.nn.softplus(output[None, :, 0] - output[:, None, 0])
    return tf.reduce_sum(wins * losses) / (tf.reduce_sum(wins) + 1) + tf.reduce_mean(output**2)


def in_batch_negatives(y, output):
    logits = tf.matmul(output, y, transpose_b=True)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(tf.shape(y)[0]), logits)


LOSSES = {
    "mse": lambda k: k.losses.MeanSquaredError(),
    "summed huber": lambda k: k.losses.Huber(reduction="sum"),
    "summed function": lambda k: lambda y, output: tf.reduce_sum((output - y) ** 2) / 8,
    "rmse": lambda k: lambda y, output: tf.sqrt(tf.reduce_mean((output - y) ** 2)),
    "ranking": lambda k: pairwise_ranking,
    "in-batch negatives": lambda k: in_batch_negatives,
}
OPTIMIZERS = {
    "sgd": lambda k: k.optimizers.SGD(0.05, momentum=0.5),
    "clipped": lambda k: k.optimizers.SGD(0.1, global_clipnorm=0.5),
    "adam": lambda k: k.optimizers.Adam(0.02, epsilon=1e-3),
    "rmsprop": lambda k: k.optimizers.RMSprop(0.02, epsilon=1e-3),
}


class RandomCase:
    """A model and its global batches, which depend only on the seed."""

    def __init__(self, seed):
        random = np.random.default_rng(seed)
        self.blocks = random.choice(list(BLOCKS), random.integers(1, 4)).tolist()
        self.loss = list(LOSSES)[seed // 2 % len(LOSSES)]  # so that every one has its turn
        self.optimizer = str(random.choice(list(OPTIMIZERS)))
        # Two rows leave a third worker with none. One would make BatchNorm differ from Keras's.
        self.batch_size = int(random.integers(4, 9))
        rows = 2 * self.batch_size + 2
        self.x, self.y = (random.normal(size=(rows, n)).astype("f4") for n in (WIDTH, 2))
        self.is_sharded = seed % 3 == 1

    def make(self, keras):
        layers = [layer for block in self.blocks for layer in BLOCKS[block](keras)]
        model = keras.Sequential([keras.Input((WIDTH,)), *layers, keras.layers.Dense(2)])
        model.compile(OPTIMIZERS[self.optimizer](keras), LOSSES[self.loss](keras))
        return model

    def batches(self):
        starts = range(self.batch_size, len(self.x), self.batch_size)
        return zip(np.split(self.x, starts), np.split(self.y, starts), strict=True)

    def feed(self):
        return feed(self.skewed_shards if self.is_sharded else (self.x, self.y), self.batch_size)

    def skewed_shards(self, config, batch_size):
        """Gives each worker but the last one row of a batch at most, and the last all the rest."""
        rank, is_last = config["rank"], config["rank"] == config["size"] - 1
        own = slice(rank, None if is_last else rank + 1)
        shares = [(x[own], y[own]) for x, y in self.batches() if len(x[own])]
        signature = tuple(tf.TensorSpec((None, width)) for width in (WIDTH, 2))
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        dataset = tf.data.Dataset.from_generator(lambda: shares, output_signature=signature)
        return dataset.with_options(options)


def plain_loop(model, case, keras):
    """Trains for two epochs, and returns each one's loss as a mean over its batches by rows."""
    loss_of, totals = LOSSES[case.loss](keras), [0.0, 0.0]
    for epoch in range(2):
        for x, y in case.batches():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(loss_of(y, model(x, training=True))) + sum(model.losses)
            gradients = tape.gradient(loss, model.trainable_weights)
            model.optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
            totals[epoch] += float(loss) * len(x) / len(case.x)
    return totals


@pytest.fixture(scope="module")
def pair():
    with closing(Workers(2)) as started:
        yield started


on_each_seed = pytest.mark.parametrize(
    ("seed", "keras"), [(seed, LIBRARIES[seed % 2]) for seed in range(12)], indirect=["keras"]
)


def assert_as_plain_loop(case, keras, histories, weights):
    model = local_runner(creator(case.make, keras)).model
    before, losses = model.get_weights(), plain_loop(model, case, keras)
    assert not np.allclose(model.get_weights()[0], before[0], atol=1e-4)
    shown = f"{case.blocks}, {case.loss}, {case.optimizer}"
    for history, found in zip(histories, weights, strict=True):
        assert [logs["loss"] for logs in history] == pytest.approx(losses, rel=1e-4), shown
        for ours, theirs in zip(found, model.get_weights(), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, err_msg=shown)


@on_each_seed
def test_one_and_three_workers_match_a_plain_loop(workers, seed, keras):
    case = RandomCase(seed)
    runner = local_runner(creator(case.make, keras))
    history = runner.fit(case.feed(), None, Options(epochs=range(2)))
    results = workers.fit(creator(case.make, keras), case.feed(), epochs=2)
    assert_identical(results)
    weights = [runner.model.get_weights(), results[0].weights]
    assert_as_plain_loop(case, keras, [history, results[0].value], weights)


@on_each_seed
def test_two_workers_match_a_plain_loop(pair, seed, keras):
    case = RandomCase(seed)
    results = pair.fit(creator(case.make, keras), case.feed(), epochs=2)
    assert_identical(results)
    assert_as_plain_loop(case, keras, [results[0].value], [results[0].weights])


@only_on("keras")
def test_two_workers_with_tensorflow_s_collectives_match_a_plain_loop(keras):
    case = RandomCase(10)
    case.blocks = ["batch norm", "regularised"]
    with closing(Workers(2, MultiWorkerStrategy)) as pair:
        results = pair.fit(creator(case.make, keras), case.feed(), epochs=2)
    assert_identical(results)
    assert_as_plain_loop(case, keras, [results[0].value], [results[0].weights])

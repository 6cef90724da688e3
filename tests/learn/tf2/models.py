"""Small models, losses and data sets that several test modules use."""

import numpy as np
import pandas as pd
import tensorflow as tf

from tests.learn.tf2.workers import feed


def regression(rows, width=3, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, width)).astype("f4")
    return x, (x.sum(1, keepdims=True) + random.normal(size=(rows, 1))).astype("f4")


def mlp(keras, loss="mse", optimizer="adam", middle=(), **arguments):
    layers = keras.layers
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4, "tanh"), *middle, layers.Dense(1)])
    model.compile(optimizer, loss, **arguments)
    return model


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-6)


def sgd(keras):
    """Returns SGD, which shows a gradient of the wrong size where Adam would hide it."""
    return keras.optimizers.SGD(0.05, momentum=0.5)


def rmse(y, output):
    return tf.sqrt(tf.reduce_mean((output - y) ** 2))


def in_order(y, output):
    """A loss that gives a value for each row, which depends on the rows before it."""
    return tf.cumsum(output - y)[:, 0] ** 2 / 10


def norm(keras, **arguments):
    # With Keras's small epsilon, a batch of two rows would amplify the rounding.
    return keras.layers.BatchNormalization(momentum=0.6, epsilon=0.1, **arguments)


def only_norm(keras, **arguments):
    layer = keras.layers.BatchNormalization(momentum=0.0, **arguments)
    model = keras.Sequential([keras.Input((3,)), layer])
    model.compile("sgd", "mse")
    return model


def towers(keras):
    """A model whose independent branches each run a BatchNorm of one size in a tf.function."""

    class Tower(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.dense, self.norm = keras.layers.Dense(2, "tanh"), norm(keras)

        def build(self, shape):
            self.dense.build(shape)
            self.norm.build((None, 2))

        @tf.function(input_signature=[tf.TensorSpec((None, 3))])
        def train(self, x):
            return self.norm(self.dense(x), training=True)

        def call(self, x, training=None):
            return self.train(x) if training else self.norm(self.dense(x), training=False)

    x = keras.Input((3,))
    joined = keras.layers.Concatenate()([Tower()(x), Tower()(x), norm(keras)(x[:, :2])])
    model = keras.Model(x, keras.layers.Dense(1)(joined))
    model.compile(keras.optimizers.SGD(0.01), keras.losses.MeanSquaredError(reduction="sum"))
    return model


SENTENCES = pd.DataFrame({"words": [list(range(n)) for n in (6, 2, 3, 1)]})
SENTENCES["tags"] = [[word % 3 for word in words] for words in SENTENCES["words"]]


def padded(columns):
    """Pads to the batch's longest sentence, and draws a number that all its rows share."""
    longest, shift = max(map(len, columns["words"])), np.random.randint(3)

    def pad(rows, value):
        return np.array([[*row, *[value] * (longest - len(row))] for row in rows])

    return {"words": pad(columns["words"], 0) + shift, "tags": pad(columns["tags"], -100)}


def tagger(keras, **arguments):
    def loss(tags, logits):
        tags, logits = tf.reshape(tf.cast(tags, tf.int32), [-1]), tf.reshape(logits, [-1, 3])
        kept = tags != -100
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tags[kept], logits[kept])
        return tf.reduce_mean(losses)

    model = keras.Sequential([keras.Input((None,), dtype="int64"), keras.layers.Embedding(9, 3)])
    model.compile(keras.optimizers.SGD(0.5), loss, **arguments)
    return model


def sentences(batch_size):
    columns = {"feature_cols": ["words"], "label_cols": ["tags"], "transform": padded}
    return feed(SENTENCES, batch_size, **columns)


WORDS = ["tea", "jam", "egg"]
BASKETS = [["tea", "jam", "egg"], ["jam"], ["egg", "tea"], [], ["tea", "tea"]]
SPENT = np.array([[3.0], [1.0], [2.5], [0.0], [1.5]], "f4")


def shopper(keras):
    """A model with a ragged input, which adds up a vector for each word of a basket."""

    class Total(keras.layers.Layer):
        def call(self, vectors):
            return tf.reduce_sum(vectors, axis=1)

        def compute_output_spec(self, vectors):
            return keras.KerasTensor((None, vectors.shape[-1]))

    basket = keras.Input((None,), dtype="string", ragged=True, name="basket")
    ids = keras.layers.StringLookup(vocabulary=WORDS)(basket)
    model = keras.Model(basket, keras.layers.Dense(1)(Total()(keras.layers.Embedding(4, 2)(ids))))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


ITEMS, LABELS = np.array([0, 1, 2, 1, 4, 0, 3]), np.arange(7, dtype="f4")


def ranker(keras):
    """A subclassed model whose own steps read a dict with the keys `item` and `label`."""

    class Ranker(keras.Model):
        def __init__(self):
            super().__init__()
            self.scores, self.error = keras.layers.Embedding(5, 1), keras.metrics.Mean("error")

        def call(self, features):
            return self.scores(features["item"])

        def loss_of(self, features):
            loss = tf.reduce_mean((self(features)[:, 0] - features["label"]) ** 2)
            self.error.update_state(loss)
            return loss

        def train_step(self, features):
            with tf.GradientTape() as tape:
                loss = self.loss_of(features)
            gradients = tape.gradient(loss, self.trainable_weights)
            self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
            return {"error": self.error.result()}

        def test_step(self, features):
            self.loss_of(features)
            return {"error": self.error.result()}

        def predict_step(self, features):
            return self({"item": features["item"]})

    model = Ranker()
    model.scores.build((None,))
    model.scores.embeddings.assign(np.zeros((5, 1), "f4"))
    model.compile(keras.optimizers.SGD(0.5))
    return model


def trained_scores():
    """Returns each item's score after the ranker has trained for one epoch in batches of 3."""
    scores = np.zeros(5)
    for rows in (slice(3), slice(3, 6), slice(6, None)):
        np.subtract.at(scores, ITEMS[rows], (scores[ITEMS] - LABELS)[rows] / len(ITEMS[rows]))
    return scores

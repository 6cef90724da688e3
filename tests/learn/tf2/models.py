"""A subclassed model whose own steps read a dict with the keys `item` and `label`."""

import numpy as np
import tensorflow as tf

ITEMS, LABELS = np.array([0, 1, 2, 1, 4, 0, 3]), np.arange(7, dtype="f4")


def ranker(keras):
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
    """Each item's score after one epoch in batches of 3."""
    scores = np.zeros(5)
    for rows in (slice(3), slice(3, 6), slice(6, None)):
        np.subtract.at(scores, ITEMS[rows], (scores[ITEMS] - LABELS)[rows] / len(ITEMS[rows]))
    return scores

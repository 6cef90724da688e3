"""A small raw table, linear models for it, and what NumPy says that they must learn.

Saved stages in tests/fixtures name this module and `torch_model`.
"""

import numpy as np
import pandas as pd
from scipy.special import softmax

from orca.data import TabularPreprocessor
from tests.conformance import reference

FEATURES = ["age", "hours", "job", "user"]
CLASSES = np.array(["high", "low", "mid"])
SCHEMA = "age long, hours double, job string, user long"
RATE, EPOCHS = 0.5, 3
FULL_BATCH = 64  # Each epoch is one step on all rows, whatever their order.

_JOBS = ("nurse", "cook", None, "pilot")
TRAIN = [
    (
        None if n % 7 == 0 else 20 + 3 * n % 41,
        None if n % 5 == 0 else 30 + n * n % 17 / 2,
        _JOBS[n % 4],
        1000 + n % 6,
        str(CLASSES[(n + n // 4) % 3]),
    )
    for n in range(30)
]
# These have a null in each column, an unseen job and an unseen user.
NEW = [
    (35, 40.5, "cook", 1001),
    (None, 31.0, "judge", 1004),
    (52, None, None, 7),
    (28, 36.0, "nurse", None),
    (None, None, None, None),
]


def preprocessor():
    return TabularPreprocessor(ids=["user"])


def training_frame(spark):
    return spark.createDataFrame(TRAIN, f"{SCHEMA}, y string").coalesce(2)


def new_rows():
    """Returns NEW with its columns in another order, and its whole numbers made floats."""
    frame = pd.DataFrame(NEW, columns=FEATURES)[FEATURES[::-1]]
    assert frame["user"].dtype == float
    return frame


def logits(rate=RATE, epochs=EPOCHS, train=TRAIN):
    """Encodes and trains in NumPy, and returns the outputs for NEW."""

    def encode(rows):
        columns = []
        for index in (0, 1):
            known = np.array([row[index] for row in train if row[index] is not None], float)
            values = np.array([row[index] for row in rows], float)
            columns.append(np.nan_to_num((values - known.mean()) / known.std()))
        for index in (2, 3):
            seen = {row[index] for row in train} - {None}
            columns.append([row[index] not in seen for row in rows])
            columns += [[row[index] == value for row in rows] for value in seen]
        return np.array(columns, float).T

    x, y = encode(train), np.searchsorted(CLASSES, [row[4] for row in train])
    batches = [np.arange(len(x))] * epochs
    weights, bias = reference.descend(np.zeros((x.shape[1], 3)), x, y, "ce", batches, rate)
    return encode(NEW) @ weights + bias


def probabilities(**arguments):
    return softmax(logits(**arguments), axis=1)


def classes(**arguments):
    return CLASSES[logits(**arguments).argmax(axis=1)].tolist()


def torch_model(config):
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(config["num_features"], config["num_classes"])
            self.users = nn.Embedding(config["vocab_sizes"]["user"], config["num_classes"])
            for parameter in self.parameters():
                nn.init.zeros_(parameter)

        def forward(self, features, user):
            return self.linear(features) + self.users(user)

    return Model()


def torch_creators():
    import torch

    loss = torch.nn.CrossEntropyLoss()
    return {"model": torch_model, "optimizer": torch.optim.SGD, "loss": loss}


def keras_model(config):
    import keras

    features = keras.Input((config["num_features"],), name="features")
    user = keras.Input((), dtype="int64", name="user")
    size = config["num_classes"]
    dense = keras.layers.Dense(size, kernel_initializer="zeros")
    users = keras.layers.Embedding(config["vocab_sizes"]["user"], size, "zeros")
    model = keras.Model([features, user], keras.layers.Add()([dense(features), users(user)]))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(config["lr"]), loss)
    return model

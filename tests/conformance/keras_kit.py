import importlib
import os
from functools import partial

import numpy as np
import tensorflow as tf

from orca.data import TabularPreprocessor
from orca.learn.tf2 import Estimator
from tests.conformance import reference
from tests.conformance.kits import Kit


def loss_of(keras, name):
    classes = partial(keras.losses.SparseCategoricalCrossentropy, from_logits=True)
    return {
        "mse": "mse",
        "sse": keras.losses.MeanSquaredError(reduction="sum"),
        "bce": keras.losses.BinaryCrossentropy(from_logits=True),
        "ce": classes(),
        "ce by class": classes(),
        "ce ignoring": classes(ignore_class=reference.IGNORED),
    }[name]


def metric_of(keras, name):
    if name == "auc":  # Keras's counts at thresholds. With this many, no two scores share one.
        return keras.metrics.AUC(num_thresholds=20_000, from_logits=True, name=name)
    if name == "accuracy":
        return keras.metrics.BinaryAccuracy(threshold=0.0, name=name)
    return name


def linear(keras, weights, loss, metrics, adam, rate):
    model = keras.Sequential([keras.Input(weights.shape[:1]), keras.layers.Dense(weights.shape[1])])
    model.set_weights([weights, np.zeros(weights.shape[1])])
    decaying = keras.optimizers.schedules.ExponentialDecay(rate, 4, 0.5)
    optimizer = keras.optimizers.Adam(decaying) if adam else keras.optimizers.SGD(rate)
    model.compile(optimizer, loss_of(keras, loss), metrics=[metric_of(keras, m) for m in metrics])
    return model


def deep(keras, inputs, batch_norm):
    layers = keras.layers
    middle = [layers.BatchNormalization()] * batch_norm
    model = keras.Sequential(
        [keras.Input((inputs,)), layers.Dense(8), *middle, layers.ReLU(4, 0.1), layers.Dense(1)]
    )
    model.compile("adam", "mse")
    return model


def total_and_tokens(x):
    return tf.reduce_sum(x, 1), {"ends": tf.stack([x[:, 0], x[:, -1]], 1), "tokens": 2 * x}


def rmse(y, output):
    return tf.sqrt(tf.reduce_mean(tf.square(output - y)))


def normalised(keras, weights, rate, epsilon):
    dense = keras.layers.Dense(1, use_bias=False)
    norm = keras.layers.BatchNormalization(epsilon=epsilon)
    model = keras.Sequential([keras.Input(weights.shape[:1]), dense, norm])
    dense.set_weights([weights])
    model.compile(keras.optimizers.SGD(rate), rmse, metrics=[rmse])
    return model


def function(keras, name):
    shapes, compute = {
        "identity": ([(1,)], tf.identity),
        "difference": ([(1,), (1,)], lambda x: x[0] - x[1]),
        "summary": (
            [(4,)],
            lambda x: {"total": tf.reduce_sum(x, 1), "square": tf.reshape(x, (-1, 2, 2))},
        ),
        "row sum": ([(2, 2, 3)], lambda x: tf.reduce_sum(x, (1, 2, 3))),
        "tokens": ([(None,)], lambda x: 2 * x),
        "total and tokens": ([(None,)], total_and_tokens),
    }[name]
    inputs = [keras.Input(shape) for shape in shapes] if shapes[1:] else keras.Input(shapes[0])
    return keras.Model(inputs, keras.layers.Lambda(compute)(inputs))


def tabular(library, loss, config):
    keras, outputs = importlib.import_module(library), reference.outputs_for(config["num_classes"])
    features, user = keras.Input((config["num_features"],)), keras.Input((), dtype="int64")
    linear = keras.layers.Dense(outputs, kernel_initializer="zeros")
    embedding = keras.layers.Embedding(config["vocab_sizes"]["user"], outputs, "zeros")
    model = keras.Model([features, user], keras.layers.Add()([linear(features), embedding(user)]))
    model.compile(keras.optimizers.SGD(0.1), loss_of(keras, loss))
    return model


def create(library, build, arguments, config):
    return build(importlib.import_module(library), *arguments)


def own_rank():
    return int(os.environ.get("RANK", 0))


class KerasKit(Kit):
    suffix = ".keras"
    rank = staticmethod(own_rank)

    def __init__(self, library, backend="ray"):
        self.library, self.backend = library, backend

    def estimator(self, build, model, workers, **arguments):
        return Estimator.from_keras(
            model_creator=partial(create, self.library, build, model),
            workers_per_node=workers,
            **{"seed": 0, "backend": self.backend, **arguments},
        )

    def linear(self, weights, loss, *, workers=2, metrics=(), adam=False, rate=0.1, **arguments):
        return self.estimator(linear, (weights, loss, metrics, adam, rate), workers, **arguments)

    def deep(self, inputs, *, workers=2, batch_norm=False, **arguments):
        return self.estimator(deep, (inputs, batch_norm), workers, **arguments)

    def normalised(self, weights, rate, epsilon, *, workers=2):
        return self.estimator(normalised, (weights, rate, epsilon), workers)

    def tabular(self, loss, *, workers=2, **arguments):
        parts = {"model_creator": partial(tabular, self.library, loss), "seed": 0}
        parts |= {"backend": self.backend, "preprocessor": TabularPreprocessor(ids=["user"])}
        return Estimator.from_keras(workers_per_node=workers, **parts | arguments)

    def function(self, name, *, workers=2):
        return self.estimator(function, (name,), workers)

    def weights(self, estimator):
        return [weight.numpy() for weight in estimator.get_model().trainable_weights]

    def fit(self, estimator, data, loss=None, **arguments):
        if loss == "ce by class":
            arguments["class_weight"] = dict(enumerate(reference.CLASS_WEIGHTS))
        history = estimator.fit(data, verbose=0, **arguments)
        names = {"loss": "loss", "batch_count": "steps", "val_loss": "val_loss"}
        names["restarts"] = "restarts"
        return [
            {name: history[key][epoch] for key, name in names.items() if key in history}
            for epoch in range(len(history["loss"]))
        ]

    def evaluate(self, estimator, data, **arguments):
        return estimator.evaluate(data, verbose=0, **arguments).by_name()

    def failing(self, rank, step, action):
        own = self.rank

        class Failing(importlib.import_module(self.library).callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                if (own(), batch) == (rank, step):
                    action()

        return Failing()

    def losses(self):
        return [name for name in reference.LOSSES if name != "ce weighted"]

"""Models for the stages' tests. Saved stages in tests/fixtures name this module and `linear`."""

import importlib

from orca.ml import KerasEstimator


def linear(config):
    keras = importlib.import_module(config.get("library", "keras"))
    losses = {
        "mse": "mse",
        "bce": keras.losses.BinaryCrossentropy(from_logits=True),
        "ce": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    }
    dense = keras.layers.Dense(config["outputs"], kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((3,)), dense])
    model.compile(keras.optimizers.SGD(config["lr"]), losses[config["loss"]])
    return model


def stage(loss, **params):
    config = {"outputs": 3 if loss == "ce" else 1, "lr": 0.1, "loss": loss}
    return KerasEstimator(**{"modelCreator": linear, "config": config, **params})

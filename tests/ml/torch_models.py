"""Models for the stages' tests. Saved stages in tests/fixtures name this module and `linear`."""

from torch import nn, optim

from orca.ml import TorchEstimator

LOSSES = {"mse": nn.MSELoss(), "bce": nn.BCEWithLogitsLoss, "ce": nn.functional.cross_entropy}


def linear(config):
    model = nn.Linear(3, config["outputs"])
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


def stage(loss, **params):
    config = {"outputs": 3 if loss == "ce" else 1, "lr": 0.1}
    creators = {"model": linear, "optimizer": optim.SGD, "loss": LOSSES[loss]}
    return TorchEstimator(**{**creators, "config": config, "workersPerNode": 2, **params})

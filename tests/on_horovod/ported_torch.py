"""Creators as a torch program for Horovod has them."""

import horovod.torch as hvd
import torch
from torch import nn

from orca.learn.pytorch import Estimator

RATE = 0.05  # for each worker


def linear(config):
    hvd.init()
    model = nn.Linear(3, 1)
    if hvd.rank() == 0:
        model.load_state_dict({"weight": torch.tensor(config["weights"].T), "bias": torch.zeros(1)})
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    return model


def wrapped(model, config):
    optimizer = config.get("optimizer", torch.optim.SGD)(model.parameters(), RATE * hvd.size())
    optimizer = hvd.DistributedOptimizer(
        optimizer, model.named_parameters(), **config.get("options", dict)()
    )
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    return optimizer


def estimator(weights, workers=2, model_dir=None, **config):
    return Estimator.from_torch(
        model=linear,
        optimizer=wrapped,
        loss=nn.MSELoss,
        config={"weights": weights, **config},
        backend="horovod",
        workers_per_node=workers,
        model_dir=model_dir,
        seed=0,
    )


def weights_of(estimator):
    return [parameter.detach().numpy().T for parameter in estimator.get_model().parameters()]

"""A linear PyTorch model, and shortcuts for searches over it."""

import os

import numpy as np
import torch
from torch import nn

from orca.automl import hp
from orca.automl.auto_estimator import AutoEstimator
from orca.automl.pytorch_utils import LR_NAME
from tests.orca.automl.reference import FULL_BATCH, TRAIN, VALIDATION


class Line(nn.Linear):
    """A linear model with zero weights. The last rank calls `config["at_step"]` in each step."""

    def __init__(self, config):
        if config.get("lr") == "bad":
            raise LookupError("no such rate")
        super().__init__(2, 1)
        nn.init.zeros_(self.weight), nn.init.zeros_(self.bias)
        self.at_step = config.get("at_step")

    def forward(self, x):
        if self.training and self.at_step and _is_last_rank():
            self.at_step()
        return super().forward(x)


def _is_last_rank():
    if torch.distributed.is_initialized():
        return torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
    return int(os.environ["HOROVOD_RANK"]) == int(os.environ["HOROVOD_SIZE"]) - 1


def search(**arguments):
    defaults = {"model_creator": Line, "optimizer": "SGD", "loss": "MSELoss"}
    return AutoEstimator.from_torch(**defaults | arguments)


def fit(auto, rates, **arguments):
    """Searches a grid of learning rates, and returns the results indexed by the rate."""
    space = {LR_NAME: hp.grid_search(rates), "batch_size": FULL_BATCH} | arguments.pop("space", {})
    auto.fit(TRAIN, validation_data=VALIDATION, search_space=space, **{"metric": "mse"} | arguments)
    return auto.results().set_index("config/lr")


def weights_of(model):
    return np.r_[model.weight.detach()[0].numpy(), model.bias.detach().numpy()]

import os

import numpy as np
import torch
from torch import nn

from orca.automl.auto_estimator import AutoEstimator


class Line(nn.Linear):
    """Starts from zero. `config["at_step"]` is called in each training step, on the last rank."""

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
    usual = {"model_creator": Line, "optimizer": "SGD", "loss": "MSELoss"}
    return AutoEstimator.from_torch(**usual | arguments)


def weights_of(model):
    return np.r_[model.weight.detach()[0].numpy(), model.bias.detach().numpy()]

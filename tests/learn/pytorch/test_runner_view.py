"""The attributes of the `runner` that callbacks receive."""

import torch
from torch import nn

from learn.pytorch.callbacks import Callback
from learn.pytorch.spec import TorchSpec
from tests.learn.pytorch.single_worker import X, Y, build, fit


def test_a_callback_may_delete_the_tensors_of_a_step():
    class Frees(Callback):
        def after_train_iter(self, runner):
            del runner.batch, runner.output, runner.target, runner.loss
            runner.put("left", [runner.batch, runner.output, runner.target, runner.loss])

    spec = TorchSpec(model=lambda: nn.Linear(3, 1), optimizer=torch.optim.SGD, loss=nn.MSELoss)
    assert fit(build(spec), (X, Y), 1, [Frees()]).get("left") == [None] * 4

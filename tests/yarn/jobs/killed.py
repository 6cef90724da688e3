"""A driver that is killed in its first attempt. Arguments: the context's as JSON, and a folder."""

import json
import os
import signal
import sys
import threading
import time

import torch

from orca import OrcaContext, init_orca_context, stop_orca_context
from orca.data import file
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import Callback

arguments, folder = sys.argv[1:]
init_orca_context(**json.loads(arguments))
is_first = not file.exists(folder)


class Script(Callback):
    def before_train_epoch(self, runner):
        if is_first and runner.epochs == 1:
            time.sleep(600)

    def after_train_epoch(self, runner):
        runner.epoch_stats["first attempt"] = is_first


def die_after_the_first_epoch():
    checkpoints = f"{folder}/checkpoints"
    while not (file.exists(checkpoints) and file.listdir(checkpoints)):
        time.sleep(0.5)
    time.sleep(10)  # in case that one was from within the epoch
    os.kill(os.getpid(), signal.SIGKILL)


def model(config):
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    return layer


if is_first:
    threading.Thread(target=die_after_the_first_epoch, daemon=True).start()
estimator = Estimator.from_torch(
    model=model,
    optimizer=lambda model, config: torch.optim.SGD(model.parameters(), 0.25),
    loss=torch.nn.MSELoss(),
    model_dir=folder,
)
ones = OrcaContext.get_spark_session().range(2).selectExpr("1d x", "1d y")
stats = estimator.fit(
    ones, 3, batch_size=1, feature_cols="x", label_cols="y", callbacks=[Script()], resume=True
)
facts = {
    "in the first attempt": [epoch["first attempt"] for epoch in stats],
    "weight": estimator.get_model().weight.item(),
}
stop_orca_context()
print("FACTS", json.dumps(facts))

"""A small regression, as a loop for the workers and as one process would train it."""

import numpy as np
import pandas as pd
import torch

from orca import train
from tests.orca.train.fake_worker import ids, shard

EPOCHS, SEED = 3, 5
_X = np.random.default_rng(0).normal(size=(92, 2))
FRAME = pd.DataFrame({"id": range(92), "a": _X[:, 0], "b.c": _X[:, 1], "y": _X @ [2.0, -1.0]})


def _parts(seed, prepare):
    torch.manual_seed(seed)
    model = prepare(torch.nn.Linear(2, 1))
    return model, torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)


def _step(model, optimizer, x, y):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x)[:, 0], y).backward()
    optimizer.step()


def _weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


def regression(config):
    """The rank config["victim"] calls config["fault"] within each epoch, and after its end."""
    model, optimizer = _parts(train.world_rank(), train.prepare_model)
    if checkpoint := train.get_checkpoint():
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
    fault = config.get("fault") if train.world_rank() == config.get("victim") else None
    for epoch in train.get_dataset_shard("train").iter_epochs(EPOCHS):
        batches = epoch.to_torch(8, feature_cols=["a", "b.c"], label_cols="y")
        for step, (x, y) in enumerate(batches):
            _step(model, optimizer, x, y)
            if step == 2:
                train.report({"epoch": epoch.epoch, "at": "middle"})
            if step == 4 and fault:
                fault()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        train.report({"epoch": epoch.epoch, "at": "end"}, checkpoint=state)
        if fault:
            fault()
    return _weights(model)


def checkpoint_each_step(config):
    """Rank 0 calls config["fault"] after each checkpoint. The loop never says where to go on."""
    model, optimizer = _parts(train.world_rank(), train.prepare_model)
    step = 0
    if checkpoint := train.get_checkpoint():
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        step = checkpoint["step"]
    for epoch in train.get_dataset_shard("train").iter_epochs(EPOCHS):
        for x, y in epoch.to_torch(8, feature_cols=["a", "b.c"], label_cols="y"):
            _step(model, optimizer, x, y)
            step += 1
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            train.report({"step": step}, checkpoint=state | {"step": step})
            if train.world_rank() == 0:
                config["fault"]()
    return _weights(model)


def batches_of_one_process(size):
    """Row numbers, for each epoch and step."""
    whole = shard(FRAME.to_dict("list"), seed=SEED)
    return [ids(epoch.iter_batches(size)) for epoch in whole.iter_epochs(EPOCHS)]


def in_one_process():
    model, optimizer = _parts(0, lambda model: model)
    table = torch.tensor(FRAME[["a", "b.c", "y"]].to_numpy(), dtype=torch.float32)
    for epoch in batches_of_one_process(16):
        for rows in epoch:
            _step(model, optimizer, table[rows, :2], table[rows, 2])
    return _weights(model)


def history(first=0):
    return [{"epoch": n, "at": at} for n in range(first, EPOCHS) for at in ("middle", "end")]

"""Loops that several tests run, and the results that one process would get."""

import numpy as np
import pandas as pd
import torch

from orca import train
from tests.orca.train.fake_worker import HUNDRED, ids, shard, worker

EPOCHS, SEED = 3, 5
_X = np.random.default_rng(0).normal(size=(92, 2))
FRAME = pd.DataFrame({"id": range(92), "a": _X[:, 0], "b.c": _X[:, 1], "y": _X @ [2.0, -1.0]})


def _model_and_optimizer(seed, prepare):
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
    """Fits a line. Rank config["victim"] calls config["fault"] within and after each epoch."""
    model, optimizer = _model_and_optimizer(train.world_rank(), train.prepare_model)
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
    model, optimizer = _model_and_optimizer(train.world_rank(), train.prepare_model)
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
    """Returns the row numbers of each epoch and step."""
    whole = shard(FRAME.to_dict("list"), seed=SEED)
    return [ids(epoch.iter_batches(size)) for epoch in whole.iter_epochs(EPOCHS)]


def in_one_process():
    model, optimizer = _model_and_optimizer(0, lambda model: model)
    table = torch.tensor(FRAME[["a", "b.c", "y"]].to_numpy(), dtype=torch.float32)
    for epoch in batches_of_one_process(16):
        for rows in epoch:
            _step(model, optimizer, table[rows, :2], table[rows, 2])
    return _weights(model)


def history(first=0):
    return [{"epoch": n, "at": at} for n in range(first, EPOCHS) for at in ("middle", "end")]


def counting_loop(start=None, *, before=None, sets_epoch=True, every=1, **options):
    """Runs three epochs of ten batches. Its checkpoints hold the epoch that they are from."""
    with worker(HUNDRED, start=start) as channel:
        state, own = train.get_checkpoint() or {"epoch": 0, "step": 0}, train.get_dataset_shard()
        step, trained = state["step"], []
        if before == "statistics":
            channel.rows_counted = sum(map(len, ids(own.iter_batches(10, **options))))
        if before == "peek":
            next(own.iter_batches(10, **options))
        for epoch in range(state["epoch"], 3):
            if sets_epoch:
                own.set_epoch(epoch)
            for batch in own.iter_batches(10, **options):
                trained.append(batch["id"].tolist())
                if (step := step + 1) % every == 0:
                    train.report({}, checkpoint={"epoch": epoch, "step": step})
    return trained, channel

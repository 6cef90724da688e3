"""The saved file of a torch estimator: what opens, and how a wrong file is explained."""

import io
import pickle
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from learn.distributed.channel import LocalChannel
from learn.distributed.worker_info import WorkerInfo
from learn.errors import CheckpointError
from learn.pytorch.runner import TorchRunner
from learn.pytorch.saving import checkpoint
from learn.pytorch.spec import TorchSpec
from learn.pytorch.strategy import Strategy
from learn.state.snapshot import Snapshot

SPEC = TorchSpec(model=partial(nn.Linear, 2, 1), optimizer=torch.optim.Adam)


def build(spec=SPEC, snapshot=None):
    return TorchRunner(spec, Strategy(WorkerInfo()), LocalChannel(), snapshot or Snapshot(seed=0))


def opened(content, trusted=False):
    return checkpoint.from_state_dict(checkpoint.read(content, "m.pt", trusted=trusted), "m.pt", 0)


class Marks:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("dumps", [checkpoint.dumps, pickle.dumps])
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_no_code_runs_from_a_file_that_is_not_trusted(tmp_path, dumps):
    mark = tmp_path / "ran"
    with pytest.raises(CheckpointError, match="trusted=True"):
        opened(dumps({"models": [Marks(str(mark))]}))
    assert not mark.exists()
    checkpoint.read(checkpoint.dumps(Marks(str(mark))), "m.pt", trusted=True).close()
    assert mark.exists()


@pytest.mark.parametrize(
    "scheduler",
    [
        partial(lr_scheduler.MultiStepLR, milestones=list(np.arange(1, 3))),
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=9),
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda epoch: np.exp(-epoch)),
        lr_scheduler.ReduceLROnPlateau,
    ],
)
def test_what_we_save_opens_without_trust_also_in_plain_torch(scheduler):
    optimizer = partial(torch.optim.Adam, lr=np.float64(0.01))
    runner = build(replace(SPEC, optimizer=optimizer, scheduler_creator=scheduler))
    content = checkpoint.to_file(runner.snapshot())
    saved = torch.load(io.BytesIO(content), weights_only=True)
    assert saved["schedulers"] == [runner.scheduler.state_dict()]
    torch.testing.assert_close(saved["models"], [runner.model.state_dict()])


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ([1, 2], "holds a list, not a model"),
        ({"step": 3, "net": {"w": torch.ones(1)}}, r"holds the keys \['step', 'net'\]"),
        ({"models": [{}], "orca": {"format": 4}}, "saved by a newer orca"),
    ],
)
def test_a_foreign_file_is_explained(saved, message):
    with pytest.raises(CheckpointError, match=message):
        opened(checkpoint.dumps(saved))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            replace(SPEC, model=partial(nn.Linear, 3, 1)),
            "(?s)saved models do not fit.*size mismatch",
        ),
        (
            replace(SPEC, optimizer=torch.optim.RMSprop),
            "RMSprop finds no setting.*\n.*weights alone",
        ),
    ],
)
def test_another_models_state_is_refused(other, message):
    with pytest.raises(CheckpointError, match=message):
        build(other, build().snapshot())


def test_building_leaves_the_callers_generators_alone():
    def draws():
        return torch.rand(1).item(), np.random.rand()

    found = []
    for builds in (False, True):
        torch.manual_seed(5)
        np.random.seed(5)
        if builds:
            build()
        found.append(draws())
    assert found[0] == found[1]


def test_a_creators_default_type_ends_with_its_runner():
    def model():
        torch.set_default_dtype(torch.float64)
        return nn.Linear(2, 1)

    runner = build(replace(SPEC, model=model))
    assert torch.get_default_dtype() == torch.float64
    runner.close()
    assert torch.get_default_dtype() == torch.float32


def test_lazy_layers_with_no_weights_are_not_saved():
    with pytest.raises(CheckpointError, match="Call fit before saving"):
        checkpoint.to_file(build(replace(SPEC, model=partial(nn.LazyLinear, 1))).snapshot())

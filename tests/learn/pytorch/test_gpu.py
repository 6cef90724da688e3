"""On a GPU, with neither Ray nor Spark: `python -m pytest tests/learn/pytorch/test_gpu.py`."""

import socket
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from torch import nn

from learn.distributed.worker_info import WorkerInfo
from learn.pytorch.callbacks import CallbackList
from learn.pytorch.metrics.collection import by_name
from learn.pytorch.options import Options
from learn.pytorch.runner import TorchRunner
from learn.pytorch.saving import checkpoint
from learn.pytorch.spec import TorchSpec
from learn.pytorch.strategy import DistributedStrategy, Strategy
from learn.state.snapshot import Snapshot
from learn.step_options import StepOptions
from orca.learn.metrics import MAE
from tests.learn.pytorch.workers import RecordingChannel, feed, regression
from tests.learn.resume_points import EVERY_STEP

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

DATA = feed(regression(50), 8, shuffle=True)
OPTIONS = Options(callbacks=CallbackList(None), epochs=2)


def runner(has_gpu, dropout=0.0, **step_options):
    spec = TorchSpec(
        model=lambda: nn.Sequential(nn.Linear(3, 8), nn.Dropout(dropout), nn.Linear(8, 1)),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.05),
        loss=nn.MSELoss,
        metrics=by_name(MAE()),
        step_options=StepOptions(**step_options),
    )
    return TorchRunner(
        spec, Strategy(WorkerInfo(has_gpu=has_gpu)), RecordingChannel(), Snapshot(seed=0)
    )


def weights(trained):
    return checkpoint.to_state_dict(trained.snapshot())["models"][0]


@pytest.mark.parametrize(
    ("step_options", "tolerance"),
    [
        ({}, 1e-5),
        ({"accumulate_steps": 3, "clip_grad_norm": 0.5}, 1e-5),
        ({"precision": "bf16"}, 5e-2),
    ],
)
def test_a_gpu_gives_the_weights_and_the_metrics_of_a_cpu(step_options, tolerance):
    on_gpu, on_cpu = runner(True, **step_options), runner(False, **step_options)
    results = [each.fit(DATA, DATA, OPTIONS)[-1].overall["val_mae"] for each in (on_gpu, on_cpu)]
    assert next(on_gpu.model.parameters()).is_cuda
    torch.testing.assert_close(weights(on_gpu), weights(on_cpu), rtol=0, atol=tolerance)
    torch.testing.assert_close(*results, rtol=0, atol=tolerance)


def test_dropout_and_the_loss_scale_go_on_from_a_snapshot():
    whole, resumed = (runner(True, 0.5, precision="fp16") for _ in range(2))
    whole.fit(DATA, None, OPTIONS, EVERY_STEP)
    midway = [sent for sent in whole.train_state.channel.sent if isinstance(sent, Snapshot)][2]
    resumed.fit(DATA, None, OPTIONS, replace(EVERY_STEP, midway=midway))
    assert resumed.scaler.state_dict() == whole.scaler.state_dict()
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=1e-4)


def test_one_group_has_nccl_for_the_gpu_and_gloo_for_the_cpu():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        urls = (f"127.0.0.1:{probe.getsockname()[1]}",)
    with closing(DistributedStrategy(WorkerInfo(has_gpu=True, urls=urls, timeout=60))) as strategy:
        tensor = torch.arange(3.0, device="cuda")
        strategy.all_reduce(tensor)
        strategy.broadcast(tensor)
        assert (tensor.tolist(), strategy.all_gather("text")) == ([0, 1, 2], ["text"])
        assert "cuda:nccl" in torch.distributed.get_backend_config()

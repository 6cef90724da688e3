"""Runs a training loop of your own on the estimators' workers and data.

Call `run` on the driver. The other functions work inside the loop that you give to it.
"""

# ruff: noqa: E402
from ray_context.environment import extras

extras.require("orca.train", "ray")

from orca.train._checkpoint import Checkpoint
from orca.train._dataset_shard import DatasetShard
from orca.train._loop_api import (
    get_checkpoint,
    get_dataset_shard,
    get_device,
    local_rank,
    prepare_model,
    report,
    world_rank,
    world_size,
)
from orca.train._results import Report, Result, ResultError
from orca.train._run import run

__all__ = [
    "Checkpoint",
    "DatasetShard",
    "Report",
    "Result",
    "ResultError",
    "get_checkpoint",
    "get_dataset_shard",
    "get_device",
    "local_rank",
    "prepare_model",
    "report",
    "run",
    "world_rank",
    "world_size",
]

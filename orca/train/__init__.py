"""Your own training loop, on the estimators' workers and data path. See docs/own-loop.md."""

from orca.train._checkpoint import Checkpoint
from orca.train._inside import (
    get_checkpoint,
    get_dataset_shard,
    get_device,
    local_rank,
    prepare_model,
    report,
    world_rank,
    world_size,
)
from orca.train._record import Report, Result, ResultError
from orca.train._run import run
from orca.train._shard import DatasetShard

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

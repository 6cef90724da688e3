"""The functions that a user's loop calls while it runs in a worker."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from learn.errors import ArgumentError
from learn.own_loop import backends
from learn.own_loop.session import Session
from orca.learn import _arguments as arguments
from orca.train._checkpoint import Checkpoint, checkpoint_data
from orca.train._dataset_shard import DatasetShard
from ray_context.errors import ContextError

# This is not thread-local, because libraries call `report` from threads of their own.
_sessions: list[Session] = []


@contextmanager
def activate(session: Session) -> Iterator[None]:
    """Makes this module's functions act on the session, for one attempt at the loop."""
    _sessions.append(session)
    try:
        yield
        session.check_checkpoint_was_read()
    finally:
        _sessions.remove(session)


def _session(caller: str) -> Session:
    if not _sessions:
        raise ContextError(
            f"{caller}() works only in a worker. Call it in the function that you give to "
            "orca.train.run."
        )
    return _sessions[-1]


def world_rank() -> int:
    """Returns this worker's rank, counted from 0."""
    return _session("world_rank").worker_info.rank


def local_rank() -> int:
    """Returns this worker's rank among the workers of its node."""
    return _session("local_rank").worker_info.local_rank


def world_size() -> int:
    """Returns the number of workers. With `min_workers`, it may change at a restart."""
    return _session("world_size").worker_info.size


def get_device() -> Any:
    """Returns this worker's GPU or the CPU, as a `torch.device` or as a name for `tf.device`."""
    session = _session("get_device")
    return backends.device(session.backend, session.worker_info)


def prepare_model(model: Any, **ddp_options: Any) -> Any:
    """Returns the model to train, on this worker's device and with rank 0's weights.

    Every worker must call it. On torch.distributed the result is a DistributedDataParallel, made
    with `ddp_options`. On Horovod it is the model itself, whose optimizer the loop must wrap. On
    "tf2" it checks that the model was made in a strategy's scope.
    """
    session = _session("prepare_model")
    return backends.prepare_model(session.backend, session.worker_info, model, ddp_options)


def get_dataset_shard(name: str = "train") -> DatasetShard:
    """Returns this worker's part of `datasets[name]`, or all of it if it is in `replicate`."""
    session = _session("get_dataset_shard")
    if not session.readers:
        raise ArgumentError(f"There is no data set. Pass datasets={{{name!r}: df}} to run.")
    reader = session.readers[arguments.choice("The data set's name", name, session.readers)]
    return DatasetShard(reader, session.worker_info)


def report(
    metrics: Mapping[str, Any],
    checkpoint: Mapping[str, Any] | str | os.PathLike[str] | None = None,
) -> None:
    """Sends metrics to the driver. It waits for no other worker, so any may leave it out.

    Rank 0's metrics make the history, and only its checkpoint is kept: a dict, a Checkpoint, or the
    path of a folder or a file. It is copied before the call returns.
    """
    make_checkpoint = partial(checkpoint_data, "checkpoint", checkpoint, file_is_checkpoint=False)
    _session("report").report(metrics, None if checkpoint is None else make_checkpoint)


def get_checkpoint() -> Checkpoint | None:
    """Returns the checkpoint to continue from, or None. All workers get the same."""
    data = _session("get_checkpoint").read_checkpoint()
    return None if data is None else Checkpoint(data)

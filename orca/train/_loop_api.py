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
    """Returns the model to train, on this worker's device and with the weights of rank 0.

    Every worker must call it. With "torch_distributed" the result is a `DistributedDataParallel`.
    With "horovod" it is the model itself, and the loop must wrap the optimizer. With "tf2" it only
    checks that the model was made in a strategy's scope.

    Args:
        model: A torch module or a Keras model.
        **ddp_options: Further arguments of `DistributedDataParallel`. Other backends take none.
    """
    session = _session("prepare_model")
    return backends.prepare_model(session.backend, session.worker_info, model, ddp_options)


def get_dataset_shard(name: str = "train") -> DatasetShard:
    """Returns this worker's part of a data set, or all of it if it is listed in `replicate`.

    Args:
        name: The data set's key in the `datasets` argument of `run`.
    """
    session = _session("get_dataset_shard")
    if not session.readers:
        raise ArgumentError(f"There is no data set. Pass datasets={{{name!r}: df}} to run.")
    reader = session.readers[arguments.choice("The data set's name", name, session.readers)]
    return DatasetShard(reader, session.worker_info)


def report(
    metrics: Mapping[str, Any],
    checkpoint: Mapping[str, Any] | str | os.PathLike[str] | None = None,
) -> None:
    """Sends metrics, and optionally a checkpoint, to the driver.

    It does not wait for the other workers, so each may call it at its own pace, or never.

    Args:
        metrics: Numbers, text, arrays or tensors, by name. They are not averaged over the workers.
            Those of rank 0 become the result's `history`.
        checkpoint: A dict with text keys, a `Checkpoint`, or the path of a folder or a file. It is
            copied before the call returns, and must fit in the driver's memory. Only the checkpoint
            of rank 0 is kept.
    """
    make_checkpoint = partial(checkpoint_data, "checkpoint", checkpoint, file_is_checkpoint=False)
    _session("report").report(metrics, None if checkpoint is None else make_checkpoint)


def get_checkpoint() -> Checkpoint | None:
    """Returns the checkpoint to continue from, or None. All workers get the same."""
    data = _session("get_checkpoint").read_checkpoint()
    return None if data is None else Checkpoint(data)

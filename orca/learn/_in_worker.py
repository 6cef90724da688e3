"""The functions that run in the workers, kept apart so that they import no driver code."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from learn.data.batches import TableFeed
from learn.distributed.handshake import listen
from learn.distributed.worker_info import WorkerInfo
from learn.machine import keep_freed_memory
from learn.prediction.output_shapes import find_row_shapes
from learn.prediction.outputs import Output
from learn.prediction.tables import predict_tables
from learn.runner import RunnerFactory
from learn.serialization import Serialized
from learn.state.snapshot import Snapshot
from ray_context.workers.worker import Worker


@dataclass(frozen=True)
class Contact:
    """Where a worker waits for its peers. The driver passes every worker's to all, through Ray."""

    url: str
    secret: bytes = field(repr=False)  # The group uses rank 0's, which is new for each build.


def worker_info_of(worker: Worker) -> WorkerInfo:
    place = worker.slot
    return WorkerInfo(
        rank=place.rank,
        size=place.size,
        local_rank=place.local_rank,
        threads=place.cores,
        has_gpu=place.gpus > 0,
    )


def ask(worker: Worker, question: Serialized[Callable[[], bool]]) -> bool:
    return question.open()()


def prepare(worker: Worker, factory: RunnerFactory) -> Contact:
    """Imports on every worker first, so that none is left waiting for one whose import fails."""
    _dismiss(worker)
    keep_freed_memory()
    factory.initialize()
    factory.spec.open()
    # The worker holds the open socket until `build`, so that no other process can take its port.
    worker.instance, url = listen(worker.slot.ip)
    return Contact(url, secrets.token_bytes(32))


def build(
    worker: Worker,
    factory: RunnerFactory,
    snapshot: Snapshot,
    contacts: tuple[Contact, ...],
    timeout: float,
) -> Snapshot | None:
    """Gives the first weights, from rank 0, if the creators have just drawn them."""
    listener, worker.instance = worker.instance, None
    worker_info = replace(
        worker_info_of(worker),
        urls=tuple(contact.url for contact in contacts),
        listener=listener,
        secret=contacts[0].secret,
        timeout=timeout,
    )
    with listener:
        worker.instance = factory.build(worker_info, worker, snapshot)
    return worker.instance.snapshot() if snapshot.state is None and worker_info.rank == 0 else None


def call(
    worker: Worker, method: str, feeds: tuple[Any, ...], options: Serialized[Any], *rest: Any
) -> Any:
    try:
        return getattr(worker.instance, method)(*feeds, options.open(), *rest)
    except BaseException:
        _dismiss(worker)
        raise


def predict(worker: Worker, feed: TableFeed, options: Serialized[Any]) -> list[Output]:
    """Each worker takes a run of consecutive rows, a block at a time."""
    selection, place = feed.selection.open(), worker.slot
    rows = np.array_split(np.arange(sum(feed.block_rows)), place.size)[place.rank]
    runs = np.split(rows, np.searchsorted(rows, np.cumsum(feed.block_rows)))
    read, runner, size = (
        feed.block_reader(worker, selection.names).read,
        worker.instance,
        feed.batch_size,
    )
    # Every worker probes the data's first row, with copies of the callbacks that are then dropped.
    shapes = find_row_shapes(runner, read(np.arange(1)), selection, size, options.open())
    tables = map(read, filter(len, runs))
    return list(predict_tables(runner, tables, selection, size, options.open(), shapes))


def _dismiss(worker: Worker) -> None:
    runner, worker.instance = worker.instance, None
    if runner is not None:
        runner.close()

"""What a Crew runs in its workers. Apart from it, so that they do not import the driver's side."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from learn.batches import TableFeed
from learn.machine import keep_freed_memory
from learn.predict import predict_tables
from learn.runner import Blueprint, Output
from learn.seat import Seat
from learn.shipping import Parcel
from learn.snapshot import Snapshot
from ray_context.worker import Worker


def seat_of(worker: Worker) -> Seat:
    place = worker.place
    return Seat(
        rank=place.rank,
        size=place.size,
        local_rank=place.local_rank,
        threads=place.cores,
        has_gpu=place.gpus > 0,
    )


def ask(worker: Worker, question: Parcel[Callable[[], bool]]) -> bool:
    return question.open()()


def prepare(worker: Worker, blueprint: Blueprint) -> str:
    """Imports on every worker first, so that none is left waiting for one whose import fails."""
    _dismiss(worker)
    keep_freed_memory()
    blueprint.initialize()
    blueprint.spec.open()
    return worker.free_url()


def build(
    worker: Worker, blueprint: Blueprint, snapshot: Snapshot, urls: tuple[str, ...], timeout: float
) -> Snapshot | None:
    """Gives the first weights, from rank 0, if the creators have just drawn them."""
    seat = replace(seat_of(worker), urls=urls, timeout=timeout)
    worker.hosted = blueprint.build(seat, worker, snapshot)
    return worker.hosted.snapshot() if snapshot.state is None and seat.rank == 0 else None


def call(
    worker: Worker, method: str, feeds: tuple[Any, ...], options: Parcel[Any], *rest: Any
) -> Any:
    try:
        return getattr(worker.hosted, method)(*feeds, options.open(), *rest)
    except BaseException:
        _dismiss(worker)
        raise


def predict(worker: Worker, feed: TableFeed, options: Parcel[Any]) -> list[Output]:
    """Each worker takes a run of consecutive rows, a block at a time."""
    selection, place = feed.selection.open(), worker.place
    rows = np.array_split(np.arange(sum(feed.block_rows)), place.size)[place.rank]
    runs = np.split(rows, np.searchsorted(rows, np.cumsum(feed.block_rows)))
    tables = map(feed.pieces(worker, selection.names).read, filter(len, runs))
    return list(predict_tables(worker.hosted, tables, selection, feed.batch_size, options.open()))


def _dismiss(worker: Worker) -> None:
    runner, worker.hosted = worker.hosted, None
    if runner is not None:
        runner.close()

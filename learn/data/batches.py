"""What a loop reads: for each step, this worker's share of the global batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from learn.data.block_reader import BlockReader, RemoteBlocks
from learn.data.columns import Batch, InputSignature, Selection
from learn.data.decoded_rows import DecodedRows
from learn.data.plan import BatchPlan, Window
from learn.data.prefetch import begun, prefetch
from learn.distributed.channel import Channel
from learn.distributed.worker_info import WorkerInfo
from learn.serialization import Serialized

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

# Of one worker. Fewer are not worth a thread, and more would take too much memory twice.
_ROWS_PLANNED_AHEAD = (10_000, 4_000_000)


@dataclass(frozen=True, kw_only=True)
class TableFeed:
    """Rows in blocks, as the driver describes them."""

    refs: tuple[Any, ...]
    block_rows: tuple[int, ...]
    row_bytes: int
    selection: Serialized[Selection]
    batch_size: int
    shuffle: bool = False
    drop_last: bool = False
    remote_blocks: RemoteBlocks | None = None  # where blocks may lie on other nodes

    def block_reader(self, channel: Channel, names: list[str]) -> BlockReader:
        return BlockReader(self.refs, self.block_rows, names, channel, self.remote_blocks)


@dataclass(frozen=True, kw_only=True)
class CreatorFeed:
    """A function that makes the framework's own kind of data set on each worker."""

    creator: Serialized[Callable[..., Any]]
    batch_size: int
    shuffle: bool | None = None  # None: as the data set says
    one_at_a_time: bool = False  # on each machine, for creators that download


Feed = TableFeed | CreatorFeed


@dataclass(frozen=True)
class Share(Generic[T_co]):
    batch: T_co
    # 0 when the share is empty. The batch is then a filler, to be run at weight 0.
    rows: int


def own_rows(rows: int, worker_info: WorkerInfo) -> tuple[slice, int]:
    """Returns a worker's slice of a whole global batch, and the `rows` of its Share."""
    count = len(range(worker_info.rank, rows, worker_info.size))
    return slice(worker_info.rank, None, worker_info.size) if count else slice(1), count


class BatchSource(Protocol[T_co]):
    """In training, every worker gets the same number of shares."""

    @property
    def steps(self) -> int | None:
        """Steps in an epoch, where that is known beforehand."""

    @property
    def can_seek(self) -> bool:
        """If not, an epoch is always read from its first step."""

    @property
    def fits_any_size(self) -> bool:
        """Whether the global batches are the same on any number of workers."""

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[Share[T_co]]: ...


class TableSource:
    can_seek = fits_any_size = True

    def __init__(
        self,
        feed: TableFeed,
        input_signature: InputSignature,
        channel: Channel,
        worker_info: WorkerInfo,
        seed: int,
        whole_batches: bool = False,
    ) -> None:
        """With `whole_batches`, a share is the whole global batch, to be cut by `own_rows`."""
        self.selection = feed.selection.open()
        self._pieces, self._input_signature = (
            feed.block_reader(channel, self.selection.names),
            input_signature,
        )
        self._plan = BatchPlan(
            rows=sum(feed.block_rows),
            batch_size=feed.batch_size,
            shuffle=feed.shuffle,
            drop_last=feed.drop_last,
            seed=seed,
            rank=0 if whole_batches else worker_info.rank,
            workers=1 if whole_batches else worker_info.size,
            row_bytes=feed.row_bytes,
        )
        self._kept: DecodedRows | None = None
        self._first: DecodedRows | None = None
        self._all: DecodedRows | None = None
        self._coming: dict[BatchPlan, Future[list[Window]]] = {}
        self.rows = self._plan.rows

    @property
    def steps(self) -> int:
        return self._plan.steps

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[Share[Batch]]:
        plan = replace(self._plan, epoch=epoch, first_step=first_step)
        known = self._coming.pop(plan, None)
        loaded = map(self._load, known.result() if known else plan.windows())
        for batches, rows in loaded if plan.is_one_window else prefetch(loaded):
            self._plan_next(plan)
            filled = [positions for positions in batches if len(positions)]
            gathered = iter(()) if rows is None else rows.batches(filled)
            for count in map(len, batches):
                yield Share(next(gathered) if count else self.filler(), count)
            del batches, filled, gathered, rows  # or three windows would be held at once

    def _plan_next(self, plan: BatchPlan) -> None:
        """Where an epoch is one window, the next one's order is worked out meanwhile."""
        least, most = _ROWS_PLANNED_AHEAD
        if plan.shuffle and plan.is_one_window and least <= plan.rows / plan.workers <= most:
            following = replace(plan, epoch=plan.epoch + 1, first_step=0)
            self._coming = {following: begun(lambda: list(following.windows()))}

    def take(self, numbers: np.ndarray) -> Batch:
        """Any rows, in any order. Data of more than one window is read anew for each batch."""
        if self._plan.is_one_window:
            self._all = self._all or self._decode(np.arange(self.rows))
            return self._all.batch(numbers)
        distinct, positions = np.unique(numbers, return_inverse=True)
        return self._decode(distinct).batch(positions)

    def _load(self, window: Window) -> tuple[list[np.ndarray], DecodedRows | None]:
        rows = self._kept
        if rows is None and len(window.rows):
            rows = self._decode(window.rows, None if self._plan.is_one_window else self._plan)
            self._kept = rows if self._plan.is_one_window else None
        return window.batches, rows

    def filler(self) -> Batch:
        """The data's first row."""
        first = np.zeros(1, np.int64)
        self._first = self._first or self._decode(first)
        return self._first.batch(first)

    def _decode(self, numbers: np.ndarray, again: BatchPlan | None = None) -> DecodedRows:
        tables = self._pieces.tables(numbers, again)
        return DecodedRows(tables, len(numbers), self.selection, self._input_signature)

"""Reads one worker's shard of a data set for a user's loop, a pass at a time."""

from __future__ import annotations

import itertools
import time
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from learn.data import column_checks
from learn.data.batches import Share, TableFeed
from learn.data.block_reader import WindowLoader
from learn.data.plan import BatchPlan
from learn.data.prefetch import prefetch
from learn.data.table_stats import TableStats
from learn.distributed.channel import Channel, Progress, ProgressThrottle
from learn.distributed.worker_info import WorkerInfo
from learn.errors import ArgumentError, DataError
from learn.own_loop.batch_layouts import BatchLayout, GatherBatch
from learn.own_loop.position import BatchSettings, PositionTracker, SavedPosition
from learn.own_loop.rebalanced_plan import RebalancedPlan


class LoopStopped(BaseException):
    """Ends the loop when the driver asks. A loop's `except Exception` does not catch it."""

    # The worker group then reports what made the driver stop, rather than this.
    caused_by_peer = True


def raise_if_stop_requested(channel: Channel) -> None:
    if channel.stop_requested():
        raise LoopStopped("The driver has ended the run.")


@dataclass(frozen=True, kw_only=True)
class DatasetFeed:
    """Describes one entry of `datasets=` to the workers."""

    name: str
    feed: TableFeed
    schema: pa.Schema
    stats: TableStats
    replicated: bool = False  # whether every worker reads all of it

    def check_columns(self, names: list[str], *, allow_nan: bool) -> None:
        """Raises DataError for a column that cannot become a tensor."""
        for name in names:
            kind = self.schema.field(name).type
            column_checks.check_type(name, kind, str(kind), takes_text=True)
            column_checks.check_values(name, self.stats.columns[name], allow_nan=allow_nan)


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options of one pass."""

    layout: BatchLayout
    batch_size: int  # of one worker
    shuffle: bool = True
    drop_last: bool = False
    prefetch: int = 0  # how many batches a thread makes at a time, or 0 for no thread
    transforms: tuple[Callable[[Any], Any], ...] = ()  # applied to each batch on that thread
    # Wraps the batches on the loop's own thread. Those that it takes early do not count as read.
    to_device: Callable[[Iterator[Share[Any]]], Iterator[Share[Any]]] = iter

    def with_transform(self, transform: Callable[[Any], Any]) -> ReadOptions:
        return replace(self, transforms=(*self.transforms, transform))

    def apply_transforms(self, batch: Any) -> Any:
        for transform in self.transforms:
            batch = transform(batch)
        return batch


class ShardReader:
    """Reads this worker's batches of one data set, and tells `position` how far the loop is.

    `checkpoint_workers` is the number of workers that made the checkpoint from which the loop was
    started, if there is one.
    """

    def __init__(
        self,
        dataset: DatasetFeed,
        channel: Channel,
        worker_info: WorkerInfo,
        position: PositionTracker,
        *,
        seed: int,
        checkpoint_workers: int | None,
    ) -> None:
        self.dataset, self.position, self.stats = dataset, position, ReadStats()
        self._channel, self._seed, self._throttle = channel, seed, ProgressThrottle()
        self._rank = 0 if dataset.replicated else worker_info.rank
        self._workers = 1 if dataset.replicated else worker_info.size
        self._checkpoint_workers = None if dataset.replicated else checkpoint_workers
        # The last pass's loader, which may hold decoded rows, and what it was made for.
        self._loader: WindowLoader[GatherBatch] | None = None
        self._loader_key: tuple[BatchPlan, BatchLayout] | None = None

    @property
    def rows(self) -> int:
        """The number of this worker's rows."""
        return len(range(self._rank, self.dataset.stats.rows, self._workers))

    def steps(self, batch_size: int, drop_last: bool) -> int:
        """Returns the number of batches in an epoch, or raises if there would be none."""
        if steps := RebalancedPlan(self._plan(batch_size, drop_last)).steps:
            return steps
        raise DataError(
            f"drop_last leaves no batch: the data set {self.dataset.name!r} has "
            f"{self.dataset.stats.rows} rows, and one step takes {batch_size * self._workers}. "
            "Lower batch_size, or turn drop_last off."
        )

    def sample(self, options: ReadOptions) -> Any:
        """Returns a batch of the data's first row, without counting it as read."""
        first = np.zeros(1, np.int64)
        tables = self.dataset.feed.block_reader(self._channel, options.layout.names).tables(first)
        return options.apply_transforms(options.layout.decode(tables, 1)(first))

    def read(
        self, options: ReadOptions, epoch: int | None, requested_step: int | None
    ) -> Iterator[Any]:
        """Yields the batches of one pass. `requested_step` is the loop's `first_step=`.

        Without an `epoch` it reads the next one. That is looked up only when the first batch is
        taken, because Lightning calls `set_epoch` after `iter()`.
        """
        position = self.position
        epoch = position.next_epoch if epoch is None else epoch
        first_step = self.steps_to_skip(options, epoch, requested_step)
        current = position.begin_pass(epoch, first_step, self._batching(options), requested_step)
        steps = self.steps(options.batch_size, options.drop_last)
        row_bytes = self.dataset.stats.row_bytes(options.layout.names)
        shares = _prefetch_in_groups(self._shares(options, epoch, first_step), options.prefetch)
        try:
            if first_step >= steps:
                position.finish_pass(current)
            asked_at = received_at = time.perf_counter()
            for step, share in enumerate(options.to_device(shares), first_step + 1):
                now = time.perf_counter()
                self.stats.add(now - asked_at, now - received_at, share.rows, row_bytes)
                received_at = now
                raise_if_stop_requested(self._channel)
                position.record_batch(current)
                if step == steps:  # A loop that knows the length may never ask for another.
                    position.finish_pass(current)
                if step == steps or self._throttle.is_due():
                    self._channel.send(Progress(epoch=epoch + 1, step=step, steps=steps))
                yield share.batch
                asked_at = time.perf_counter()
        finally:
            position.close_pass(current)

    def check_first_step(self, first_step: int) -> None:
        """Raises if `first_step=` counts the steps of another number of workers."""
        if first_step and self._checkpoint_workers not in (None, self._workers):
            raise ArgumentError(
                f"first_step={first_step} counts the steps of the checkpoint's "
                f"{self._checkpoint_workers} worker(s), and there are {self._workers} now, so some "
                "rows would be read twice and some never. Leave out first_step= and use the "
                "same batch_size * world_size() as before, or resume with "
                f"num_workers={self._checkpoint_workers} and no min_workers. first_step=0 reads "
                "the whole epoch again."
            )

    def steps_to_skip(self, options: ReadOptions, epoch: int, requested_step: int | None) -> int:
        """Returns how many batches a pass skips: by default, those that its checkpoint had read."""
        if requested_step is None:
            self.position.check_epoch_has_not_ended(epoch)
        saved = self.position.position_to_continue(epoch)
        if saved is None or requested_step == 0:
            return requested_step or 0
        place = "at the last batch of" if saved.at_last_batch else f"{saved.step} batch(es) into"
        where = f"The checkpoint was reported {place} epoch {epoch} of {self.dataset.name!r}"
        if requested_step is None and saved.finished_passes and saved.call is None:
            raise ArgumentError(
                f"{where}, and an earlier pass had followed set_epoch({epoch}) too. This pass "
                "would get no rows, though it may need them, for example to compute statistics. "
                "Call set_epoch only before training passes, and begin the training at epoch "
                f"{epoch + 1}."
            )
        if requested_step is None and saved.finished_passes:
            raise ArgumentError(
                f"{where}, in pass {saved.finished_passes + 1} of that epoch, so the passes before "
                "it would be repeated. Report checkpoints only in an epoch's first pass, or keep "
                "the pass and the step in your checkpoint and give first_step= to each pass."
            )
        if saved.at_last_batch:
            return requested_step or self.steps(options.batch_size, options.drop_last)
        if changes := self._changes_since(saved, options):
            raise ArgumentError(
                f"{where}, and {' and '.join(changes)} since, so some rows would be read twice "
                "and some never. Read the same rows in the same order and with the same options, "
                "and use batch_size=total // world_size() if the number of workers can change. "
                "To read the whole epoch again, pass first_step=0."
            )
        return requested_step or saved.step

    def _changes_since(self, saved: SavedPosition, options: ReadOptions) -> list[str]:
        """Describes each change that would give the steps before `saved` other rows than then."""
        now = self._batching(options)
        changes = [
            "the rows' order has changed"
            if name == "order"
            else f"{name} has changed from {before} to {now.get(name)}"
            for name, before in (saved.batching or {}).items()
            if before != now.get(name)
        ]
        workers = self._checkpoint_workers or self._workers
        if workers != self._workers and not changes:
            plan = self._plan(options.batch_size, options.drop_last)
            plans = map(RebalancedPlan, (plan, replace(plan, workers=workers)))
            if saved.batching is None or not all(each.follows_plan(saved.step) for each in plans):
                return [f"the number of workers has changed from {workers} to {self._workers}"]
        return changes

    def _batching(self, options: ReadOptions) -> BatchSettings:
        """Returns the settings of a pass. Checkpoints store them under these names."""
        return {
            "batch_size * world_size()": options.batch_size * self._workers,
            "shuffle": options.shuffle,
            "drop_last": options.drop_last,
            "order": self.dataset.stats.fingerprint,
        }

    def _plan(self, batch_size: int, drop_last: bool) -> BatchPlan:
        return BatchPlan(
            rows=self.dataset.stats.rows,
            batch_size=batch_size * self._workers,
            drop_last=drop_last,
            seed=self._seed,
            rank=self._rank,
            workers=self._workers,
            row_bytes=self.dataset.feed.row_bytes,
        )

    def _shares(self, options: ReadOptions, epoch: int, first_step: int) -> Iterator[Share[Any]]:
        plan = replace(self._plan(options.batch_size, options.drop_last), shuffle=options.shuffle)
        loader, layout = self._loader, options.layout
        if loader is None or self._loader_key != (plan, layout):
            blocks = self.dataset.feed.block_reader(self._channel, layout.names)
            loader = WindowLoader(blocks, plan, layout.decode)
            self._loader, self._loader_key = loader, (plan, layout)
        windows = RebalancedPlan(replace(plan, epoch=epoch)).windows(first_step)
        for batches, gather_batch in loader.load(windows):
            assert gather_batch is not None  # No window of a rebalanced plan is empty.
            for positions in batches:
                yield Share(options.apply_transforms(gather_batch(positions)), len(positions))
            del batches, gather_batch  # Otherwise three windows would be held at once.


class ReadStats:
    """Measures how long a loop has waited for its batches, and how fast it has read them."""

    def __init__(self) -> None:
        self._waits = array("d")
        self._rows = self._bytes = 0
        self._seconds = 0.0

    def add(self, waited: float, elapsed: float, rows: int, row_bytes: int) -> None:
        """Counts a batch. `elapsed` is the time since the one before, with the loop's own work."""
        self._waits.append(waited)
        self._rows += rows
        self._bytes += rows * row_bytes
        self._seconds += elapsed

    def summary(self) -> dict[str, float]:
        waits = self._waits[:]  # It is copied, since tf.data adds to it from a thread of its own.
        median, p95, longest = np.percentile(waits or [0.0], [50, 95, 100]).tolist()
        return {
            "batches": len(waits),
            "rows": self._rows,
            "wait_total": float(sum(waits)),
            "wait_median": median,
            "wait_p95": p95,
            "wait_max": longest,
            "mib_per_second": self._bytes / 2**20 / self._seconds if self._seconds else 0.0,
        }


def _prefetch_in_groups(items: Iterator[Any], count: int) -> Iterator[Any]:
    """Prefetches `count` items at a time, since waking a thread costs more than a small batch."""
    if not count:
        return items
    groups = iter(lambda: list(itertools.islice(items, count)), [])
    return itertools.chain.from_iterable(prefetch(groups))

"""Reads one worker's part of a data set, an epoch at a time and ahead of the loop."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from learn.data import column_checks
from learn.data.batches import Share, TableFeed
from learn.data.plan import BatchPlan, Window
from learn.data.prefetch import prefetch
from learn.data.table_stats import TableStats
from learn.distributed.channel import Channel, Progress, ProgressThrottle
from learn.distributed.worker_info import WorkerInfo
from learn.errors import ArgumentError, DataError
from learn.own_loop.batch_forms import Form, Gather
from learn.own_loop.epoch_batches import Deal
from learn.own_loop.link import leave_if_asked
from learn.own_loop.position import Batching, Mark, Position
from learn.own_loop.waits import Waits


@dataclass(frozen=True, kw_only=True)
class Source:
    """A data set, as the driver describes it."""

    name: str
    feed: TableFeed
    schema: pa.Schema
    survey: TableStats
    replicated: bool = False

    def check(self, names: list[str], *, allow_nan: bool) -> None:
        """Refuses columns that cannot become tensors."""
        for name in names:
            kind = self.schema.field(name).type
            column_checks.check_type(name, kind, str(kind), takes_text=True)
            column_checks.check_values(name, self.survey.columns[name], allow_nan=allow_nan)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read an epoch."""

    form: Form
    batch_size: int  # of one worker
    shuffle: bool = True
    drop_last: bool = False
    prefetch: int = 0
    stages: tuple[Callable[[Any], Any], ...] = ()  # applied to each batch, ahead of the loop
    # Runs on the loop's thread. What it takes early does not count as read.
    deliver: Callable[[Iterator[Share[Any]]], Iterator[Share[Any]]] = iter

    def then(self, stage: Callable[[Any], Any]) -> Reading:
        return replace(self, stages=(*self.stages, stage))

    def finish(self, batch: Any) -> Any:
        for stage in self.stages:
            batch = stage(batch)
        return batch


class Reader:
    def __init__(
        self,
        source: Source,
        channel: Channel,
        worker_info: WorkerInfo,
        position: Position,
        *,
        seed: int,
        workers_before: int | None,
    ) -> None:
        self.source, self.position, self.waits = source, position, Waits()
        self._channel, self._seed, self._pace = channel, seed, ProgressThrottle()
        self._rank, self._workers = (
            (0, 1) if source.replicated else (worker_info.rank, worker_info.size)
        )
        self._workers_before = None if source.replicated else workers_before
        self._tables: _Tables | None = None

    @property
    def rows(self) -> int:
        return len(range(self._rank, self.source.survey.rows, self._workers))

    def check_first_step(self, first_step: int) -> None:
        if first_step and self._workers_before not in (None, self._workers):
            raise ArgumentError(
                f"first_step={first_step} counts the steps of the checkpoint's "
                f"{self._workers_before} worker(s), and there are {self._workers} now, so some "
                "rows would be read twice and some never. Leave out first_step= and use the "
                "same batch_size * world_size() as before, or resume with "
                f"num_workers={self._workers_before} and no min_workers. first_step=0 reads the "
                "whole epoch again."
            )

    def first_step(self, reading: Reading, epoch: int, given: int | None) -> int:
        """Returns how many batches a pass skips: by default, those that its checkpoint had read."""
        if given is None:
            self.position.check_has_not_ended(epoch)
        mark = self.position.interrupted(epoch)
        if mark is None or given == 0:
            return given or 0
        place = "at the last batch of" if mark.at_last_batch else f"{mark.step} batch(es) into"
        where = f"The checkpoint was reported {place} epoch {epoch} of {self.source.name!r}"
        if given is None and mark.finished_passes and mark.call is None:
            raise ArgumentError(
                f"{where}, and an earlier pass had followed set_epoch({epoch}) too. This pass "
                "would get no rows, though it may be the one for statistics. Call set_epoch only "
                f"before training passes, and begin the training at epoch {epoch + 1}."
            )
        if given is None and mark.finished_passes:
            raise ArgumentError(
                f"{where}, in pass {mark.finished_passes + 1} of that epoch, so the passes before "
                "it would be repeated. Report checkpoints only in an epoch's first pass, or keep "
                "the pass and the step in your checkpoint and give first_step= to each pass."
            )
        if mark.at_last_batch:
            return self.steps(reading.batch_size, reading.drop_last) if given is None else given
        if changes := self._changes(mark, reading):
            raise ArgumentError(
                f"{where}, and {' and '.join(changes)} since, so some rows would be read twice "
                "and some never. Read the same rows in the same order and with the same options, "
                "with batch_size=total // world_size() if the number of workers can change. To "
                "read the whole epoch again, pass first_step=0."
            )
        return mark.step if given is None else given

    def _changes(self, mark: Mark, reading: Reading) -> list[str]:
        """Describes whatever gives the steps before the mark other rows than they had then."""
        now = self._batching(reading)
        changes = [
            "the rows' order has changed"
            if name == "order"
            else f"{name} has changed from {before} to {now.get(name)}"
            for name, before in (mark.batching or {}).items()
            if before != now.get(name)
        ]
        workers = self._workers_before or self._workers
        if workers != self._workers and not changes:
            plan = self._plan(reading.batch_size, reading.drop_last)
            deals = (Deal(plan), Deal(replace(plan, workers=workers)))
            if mark.batching is None or not all(deal.follows_plan(mark.step) for deal in deals):
                return [f"the number of workers has changed from {workers} to {self._workers}"]
        return changes

    def _batching(self, reading: Reading) -> Batching:
        return {
            "batch_size * world_size()": reading.batch_size * self._workers,
            "shuffle": reading.shuffle,
            "drop_last": reading.drop_last,
            "order": self.source.survey.fingerprint,
        }

    def steps(self, batch_size: int, drop_last: bool) -> int:
        if steps := Deal(self._plan(batch_size, drop_last)).steps:
            return steps
        raise DataError(
            f"drop_last leaves no batch: the data set {self.source.name!r} has "
            f"{self.source.survey.rows} rows, and one step takes {batch_size * self._workers}. "
            "Lower batch_size, or turn drop_last off."
        )

    def sample(self, reading: Reading) -> Any:
        """A batch of the data's first row. It counts for nothing."""
        first = np.zeros(1, np.int64)
        table = self.source.feed.block_reader(self._channel, reading.form.names).read(first)
        return reading.finish(reading.form.decode(table)(first))

    def read(self, reading: Reading, epoch: int | None, first_step: int | None) -> Iterator[Any]:
        """With no `epoch`, the next, as of the first batch: Lightning names it after `iter()`."""
        epoch = self.position.next_epoch if epoch is None else epoch
        plan = self._plan(reading.batch_size, reading.drop_last)
        deal = Deal(replace(plan, shuffle=reading.shuffle, epoch=epoch))
        chosen, first_step = first_step, self.first_step(reading, epoch, first_step)
        current = self.position.begin(epoch, first_step, self._batching(reading), chosen)
        steps, row_bytes = deal.steps, self.source.survey.row_bytes(reading.form.names)
        batches = reading.deliver(_ahead(self._made(reading, deal, first_step), reading.prefetch))
        try:
            if first_step >= steps:
                self.position.finish(current)
            asked = given = time.perf_counter()
            for step, share in enumerate(batches, first_step + 1):
                before, given = given, time.perf_counter()
                self.waits.add(
                    waited=given - asked,
                    elapsed=given - before,
                    rows=share.rows,
                    row_bytes=row_bytes,
                )
                leave_if_asked(self._channel)
                self.position.advance(current)
                if step == steps:  # a loop that knows the length never asks for more
                    self.position.finish(current)
                if step == steps or self._pace.is_due():
                    self._channel.send(Progress(epoch=epoch + 1, step=step, steps=steps))
                yield share.batch
                asked = time.perf_counter()
        finally:
            self.position.end(current)

    def _plan(self, batch_size: int, drop_last: bool) -> BatchPlan:
        return BatchPlan(
            rows=self.source.survey.rows,
            batch_size=batch_size * self._workers,
            drop_last=drop_last,
            seed=self._seed,
            rank=self._rank,
            workers=self._workers,
            row_bytes=self.source.feed.row_bytes,
        )

    def _made(self, reading: Reading, deal: Deal, first_step: int) -> Iterator[Share[Any]]:
        plan, tables = replace(deal.plan, epoch=0), self._tables
        if tables is None or (tables.plan, tables.form) != (plan, reading.form):
            tables = self._tables = _Tables(self.source.feed, self._channel, plan, reading.form)
        loaded = map(tables.load, deal.windows(first_step))
        for batches, gather in loaded if plan.is_one_window else prefetch(loaded):
            for positions in batches:
                yield Share(reading.finish(gather(positions)), len(positions))
            del batches, gather  # or three windows would be held at once


class _Tables:
    """The decoded windows of one plan in one form. Data that is one window is decoded once."""

    def __init__(self, feed: TableFeed, channel: Channel, plan: BatchPlan, form: Form) -> None:
        self.plan, self.form = plan, form
        self._pieces = feed.block_reader(channel, form.names)
        self._kept: Gather | None = None

    def load(self, window: Window) -> tuple[list[np.ndarray], Gather]:
        gather, is_all = self._kept, self.plan.is_one_window
        if gather is None:
            gather = self.form.decode(self._pieces.read(window.rows, None if is_all else self.plan))
            self._kept = gather if is_all else None
        return window.batches, gather


def _ahead(items: Iterator[Any], count: int) -> Iterator[Any]:
    """So many at a time, since waking a thread costs more than gathering a small batch."""
    if not count:
        return items
    groups = iter(lambda: list(itertools.islice(items, count)), [])
    return itertools.chain.from_iterable(prefetch(groups))

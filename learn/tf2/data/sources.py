"""Keras batches from a feed: blocks, or the tf.data.Dataset that a creator returns."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from learn import creators
from learn.data.batches import (
    BatchSource,
    CreatorFeed,
    Feed,
    Share,
    TableFeed,
    TableSource,
    own_rows,
)
from learn.data.columns import Batch
from learn.data.plan import derive_seed
from learn.data.user_batches import BatchFormat, IterableSource
from learn.errors import ArgumentError, DataError
from learn.seeding import seeded_python
from learn.tf2.data.slicing import count_rows, sliced
from learn.tf2.seeding import seeded
from learn.tf2.strategy import Strategy

if TYPE_CHECKING:
    from learn.tf2.runner import TFRunner

_TRANSFORM = 3  # sets a transform's seeds apart from those that BatchPlan derives
_SHARD_IT_YOURSELF = (
    "To give each worker its own rows, use config['rank'] and config['size'], and set the data "
    "set's options.experimental_distribute.auto_shard_policy to OFF."
)


def open_source(
    feed: Feed, runner: TFRunner, *, training: bool, steps: int | None, data_config: Any
) -> BatchSource[Any]:
    """With `steps`, training goes on through the data from epoch to epoch, and round again."""
    if not isinstance(feed, CreatorFeed):
        return _Columns(feed, runner, steps, repeats=training)

    worker_info = runner.worker_info
    config = runner.config | {
        "batch_size": feed.batch_size,
        "rank": worker_info.rank,
        "size": worker_info.size,
        "data_config": data_config or {},
    }
    # One seed on every worker, so that all shuffle and split alike.
    with creators.data_creator_lock(feed.one_at_a_time, worker_info.timeout), seeded(runner.seed):
        made = creators.create(feed.creator.open(), config=config, batch_size=feed.batch_size)
    if not isinstance(made, tf.data.Dataset):
        raise DataError(f"The data creator returned {made!r}, not a batched tf.data.Dataset.")
    if any(spec.shape.rank == 0 for spec in tf.nest.flatten(made.element_spec)):
        raise DataError(
            "The data creator's Dataset has no batches. End it with .batch(batch_size)."
        )
    if steps is None and made.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ArgumentError(
            "The data creator's Dataset never ends. Drop its repeat(), or pass steps_per_epoch=, "
            "validation_steps= or num_steps=."
        )
    if feed.shuffle:
        raise ArgumentError(
            "shuffle=True cannot reorder a Dataset. Call .shuffle() in its creator."
        )
    return _Dataset(made, runner.strategy, feed.batch_size, steps, repeats=training)


def reads_on(source: BatchSource[Any]) -> bool:
    """Whether an epoch's batches depend on how many the call has read before."""
    return isinstance(source, _Dataset) and source.reads_on


def skip_passes(source: BatchSource[Any] | None, passes: int) -> None:
    """Moves a Dataset's shuffle on, as if it had been read so often."""
    if isinstance(source, _Dataset):
        for _ in range(passes):
            source._batches()


class _Columns:
    can_seek = fits_any_size = True

    def __init__(
        self, feed: TableFeed, runner: TFRunner, steps: int | None, *, repeats: bool
    ) -> None:
        self._feeder, self._worker_info, self._seed = runner.feeder, runner.worker_info, runner.seed
        # A transform may pad to the longest row that it sees, so it has to see the global batch.
        self._is_whole = runner.steps.combines_rows and feed.selection.open().transform is not None
        self._table = table = TableSource(
            feed,
            runner.input_signature,
            runner.channel,
            runner.worker_info,
            runner.seed,
            self._is_whole,
        )
        self.steps = table.steps if steps is None else steps if repeats else min(steps, table.steps)

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[Share[Any]]:
        first_pass, offset = divmod(epoch * self.steps + first_step, self._table.steps)
        passes = (
            self._shares(number, offset if number == first_pass else 0)
            for number in itertools.count(first_pass)
        )
        for share in itertools.islice(
            itertools.chain.from_iterable(passes), self.steps - first_step
        ):
            yield Share(self._feeder.data(share.batch), share.rows)

    def _shares(self, number: int, first_step: int) -> Iterator[Share[Batch]]:
        """Yields this worker's shares of one pass. A whole batch is transformed alike on all."""
        shares = self._table.epoch(number, first_step)
        if not self._is_whole:
            yield from shares
            return
        for step in range(first_step, self._table.steps):
            with seeded_python(derive_seed(self._seed, _TRANSFORM, number, step)):
                whole = next(shares)
            own, rows = own_rows(whole.rows, self._worker_info)
            yield Share(whole.batch[own], rows)


class _Dataset:
    can_seek = False

    def __init__(
        self,
        dataset: tf.data.Dataset,
        strategy: Strategy,
        batch_size: int,
        steps: int | None,
        *,
        repeats: bool,
    ) -> None:
        self._dataset, self._strategy, self._limit = dataset, strategy, steps
        policy = dataset.options().experimental_distribute.auto_shard_policy
        self.fits_any_size = policy != tf.data.experimental.AutoShardPolicy.OFF
        self._is_own = not self.fits_any_size or strategy.worker_info.size == 1
        self.reads_on = steps is not None and repeats
        self._endless = self._repeated() if self.reads_on else None
        self._passes = 0
        self._length = max(0, int(dataset.cardinality()))  # 0 where it is not known
        self._share_size = max(1, batch_size // strategy.worker_info.size)
        batch_format = BatchFormat[Any](
            count_rows=count_rows, to_numpy=_to_numpy, find_cut=self._find_cut
        )
        self._opaque = IterableSource(
            lambda _: self._batches(), batch_format, strategy.worker_info, strategy.gather_objects
        )

    @property
    def steps(self) -> int | None:
        batches_per_step = (
            self._strategy.worker_info.size if self._opaque.deals_whole_batches else 1
        )
        return self._limit or -(-self._length // batches_per_step) or None

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[Share[Any]]:
        if self._endless is None or not self._passes:
            while self._passes < epoch:  # each iterator moves a shuffle on to its next order
                self._batches()
        if self._endless is not None:
            return itertools.islice(self._endless, self._limit)
        return itertools.islice(self._shares(), self._limit)

    def _batches(self) -> Iterator[Any]:
        self._passes += 1
        return iter(self._dataset)

    def _repeated(self) -> Iterator[Share[Any]]:
        while first := next(shares := self._shares(), None):
            yield first
            yield from shares

    def _shares(self) -> Iterator[Share[Any]]:
        return self._opaque.epoch(0) if self._is_own else self._split()

    def _find_cut(self, first: Any) -> Callable[[Any], Share[Any]] | None:
        """For a Dataset that turns auto-sharding off, and yet is the same on every worker.

        Batches of one worker's share are dealt whole. Any others are global ones, and are cut.
        """
        return None if count_rows(first) == self._share_size else self._own_part

    def _split(self) -> Iterator[Share[Any]]:
        """Every worker reads each global batch, and takes its part."""
        batches = self._batches()
        while True:
            batch = next(batches, None)
            if len(set(self._strategy.gather_objects(_fingerprint(batch)))) > 1:
                raise DataError(
                    "The data creator gave different batches on different workers. Each must "
                    f"make the same Dataset, which is then split for you. {_SHARD_IT_YOURSELF}"
                )
            if batch is None:
                return
            if count_rows(batch):
                yield self._own_part(batch)

    def _own_part(self, batch: Any) -> Share[Any]:
        rows, worker_info = count_rows(batch), self._strategy.worker_info
        start, stop = (
            -(-rows * rank // worker_info.size) for rank in (worker_info.rank, worker_info.rank + 1)
        )
        return Share(
            sliced(batch, slice(start, stop) if stop > start else slice(0, 1)), stop - start
        )


def _to_numpy(value: Any) -> Any:
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        # The extra axis keeps a component from being taken for an array of rows.
        return [np.asarray(part)[None] for part in tf.nest.flatten(value, expand_composites=True)]
    return np.asarray(value) if isinstance(value, tf.Tensor) else value


def _fingerprint(batch: Any) -> tuple[int, ...] | None:
    """Of the labels if there are any, since the inputs may be augmented at random."""
    if batch is None:
        return None
    telling = batch[1] if isinstance(batch, tuple) and len(batch) > 1 else batch
    arrays = (np.asarray(t) for t in tf.nest.flatten(telling, expand_composites=True))
    return tuple(zlib.crc32(b"".join(a.flat) if a.dtype == object else a.tobytes()) for a in arrays)

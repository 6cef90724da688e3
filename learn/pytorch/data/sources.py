"""Torch batches from a feed: blocks, a map-style data set, or the user's own iterable."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils import data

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
from learn.data.plan import BatchPlan, derive_seed
from learn.data.user_batches import BatchFormat, IterableSource
from learn.errors import DataError
from learn.pytorch.data import tensors
from learn.pytorch.data.devices import OnGpu
from learn.pytorch.data.rows import GlobalCollate, TensorSource, Weighted
from learn.pytorch.metrics import kept_rows
from learn.pytorch.seeding import seeded, seeded_items

if TYPE_CHECKING:
    from learn.pytorch.runner import TorchRunner

_SIZE = "batch_size"


class _Offered(int):
    """The batch size that a creator is given, to tell it from an equal one of the creator's own."""


class Loader:
    """`runner.train_loader` and `runner.val_loader`: this worker's batches of the current epoch."""

    def __init__(self, source: BatchSource[Any], runner: TorchRunner) -> None:
        self.source, self._runner = source, runner

    def __iter__(self) -> Iterator[Any]:
        source = self.source
        if (opaque := opaque_source(source)) is not None:  # A callback may read on one rank only.
            source = opaque.without_collectives()
            source = (
                OnGpu(source, self._runner.device) if self._runner._worker_info.has_gpu else source
            )
        for share in source.epoch(self._runner.epochs):
            if share.rows:
                yield share.batch.batch if isinstance(share.batch, Weighted) else share.batch

    def __len__(self) -> int:
        if self.source.steps is None:
            raise TypeError("The data creator's iterable has no length that all workers share.")
        return self.source.steps

    @property
    def dataset(self) -> Any:
        return self.source.dataset  # type: ignore[attr-defined]


def open_sources(
    train: Feed | None, validation: Feed | None, runner: TorchRunner
) -> list[BatchSource[Any] | None]:
    """A creator that returns two loaders gives the validation data too, unless other is given."""
    sources: list[BatchSource[Any] | None] = [None, None]
    for place, feed in enumerate((train, validation)):
        if isinstance(feed, CreatorFeed):
            creation = _Creation(feed, runner)
            sources[place] = _from_creator(creation, runner, training=not place)
            if validation is None and creation.has_validation:
                sources[1] = _from_creator(creation, runner, training=False)
        elif feed is not None:
            sources[place] = _from_table(feed, runner, training=not place)
    if runner._worker_info.has_gpu:
        return [source and OnGpu(source, runner.device) for source in sources]
    return sources


def opaque_source(source: BatchSource[Any]) -> IterableSource[Any] | None:
    """Returns the source of the user's own batches, if that is what this one reads."""
    inner = source.source if isinstance(source, OnGpu) else source
    return inner if isinstance(inner, IterableSource) else None


def _from_table(feed: TableFeed, runner: TorchRunner, *, training: bool) -> BatchSource[Any]:
    config = runner.config
    may_pad = feed.selection.open().transform is not None or config.get("collate_fn") is not None
    whole = may_pad and runner._needs_global_batch(training=training)
    table = TableSource(
        feed, runner.input_signature, runner._channel, runner._worker_info, runner._seed, whole
    )
    source = TensorSource(table, runner, whole)
    if not training or all(config.get(key) is None for key in ("sampler", "batch_sampler")):
        return source
    loader = source.sampled(config, feed.batch_size, feed.drop_last)
    return _DatasetSource(loader, loader.batch_size, None, runner, training, whole)


class _Creation:
    """Calls a data creator: once, and again only where that cannot be helped."""

    def __init__(self, feed: CreatorFeed, runner: TorchRunner) -> None:
        self.feed, self._runner, self._creator = feed, runner, feed.creator.open()
        self.share = _Offered(max(1, feed.batch_size // runner.size))
        offered = ("config", "batch_size")
        self._takes_size = creators.count_arguments(self._creator, "The creator", *offered) > 1
        self.reads_size = self._takes_size
        self._first = self._call(self.share)
        self.has_validation = _is_pair(self._first) and self._first[1] is not None

    def made(self, training: bool, size: int | None = None) -> Any:
        """With a `size`, it is made anew."""
        made = self._first if size is None else self._call(size)
        return made[int(self.has_validation and not training)] if _is_pair(made) else made

    def _call(self, size: int) -> Any:
        runner = self._runner
        config = runner.config if self._takes_size else _WithSize(runner.config, size)
        # One seed on every worker, so that a random_split splits alike.
        with (
            creators.data_creator_lock(self.feed.one_at_a_time, runner._worker_info.timeout),
            seeded(runner._seed),
        ):
            made = creators.create(self._creator, config=config, batch_size=size)
        if isinstance(config, _WithSize):
            self.reads_size |= config.has_given
            runner.config.update(item for item in config.items() if item[0] != _SIZE)
        return made


class _WithSize(dict[str, Any]):
    """For a creator that takes no size. One that has a default of its own for it keeps that."""

    def __init__(self, config: dict[str, Any], size: int) -> None:
        super().__init__(config, **({_SIZE: size} if _SIZE in config else {}))
        self._size, self.has_given = size, _SIZE in config

    def __missing__(self, key: str) -> int:
        if key != _SIZE:
            raise KeyError(key)
        self.has_given = True
        return self._size


def _is_pair(made: Any) -> bool:
    """Of a training and a validation loader, and not of two batches."""
    is_two = isinstance(made, list | tuple) and len(made) == 2
    return is_two and isinstance(made[0], data.DataLoader | data.Dataset | Iterator)


def _from_creator(creation: _Creation, runner: TorchRunner, *, training: bool) -> BatchSource[Any]:
    feed, share, made = creation.feed, creation.share, creation.made(training)
    if isinstance(made, data.Dataset):
        shuffle = training and not isinstance(made, data.IterableDataset)
        made = data.DataLoader(made, share, shuffle=shuffle)
    if _is_plannable(made):
        if made.batch_size is not share and creation.reads_size and share != feed.batch_size:
            made = creation.made(training, feed.batch_size)  # whatever one process would get
        batch_size = feed.batch_size if made.batch_size is share else made.batch_size
        may_pad = made.collate_fn is not data.default_collate
        whole = may_pad and runner._needs_global_batch(training=training)
        return _DatasetSource(made, batch_size, feed.shuffle, runner, training, whole)
    if not isinstance(made, Iterable):
        raise DataError(
            f"The data creator returned {made!r}. It must return a DataLoader, a Dataset or an "
            "iterable of batches."
        )

    unused = [made]

    def batches(epoch: int) -> Iterable[Any]:
        if hasattr(sampler := getattr(made, "sampler", None), "set_epoch"):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]
        iterable = made
        if isinstance(made, Iterator):  # it can be read only once
            iterable = unused.pop() if unused else creation.made(training, share)
        # Seeded alike on every worker, so that all draw the same shuffle, which is then split.
        return seeded_items(iterable, derive_seed(runner._seed, epoch))

    batch_format = BatchFormat[Any](
        count_rows=tensors.count_rows,
        to_numpy=_to_numpy,
        copy=lambda batch: kept_rows.map_leaves(_copy_of, [batch]),
    )
    sampler = getattr(made, "sampler", None)
    is_split = isinstance(sampler, data.DistributedSampler) and sampler.num_replicas > 1
    gather = runner._strategy.gather
    return IterableSource(batches, batch_format, runner._worker_info, gather, is_split=is_split)


def _copy_of(value: Any) -> Any:
    if torch.is_tensor(value) and value.is_leaf:
        return value.detach().clone().requires_grad_(value.requires_grad)
    return value.copy() if isinstance(value, np.ndarray) else value


def _to_numpy(value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    if value.is_nested:
        return list(value.unbind())
    if value.layout != torch.strided:
        sparse = value.to_sparse_coo().coalesce()
        return [sparse.indices().reshape(1, -1), sparse.values()[None]]
    return tensors.to_numpy(value)


def _is_plannable(loader: Any) -> bool:
    return (
        type(loader) is data.DataLoader  # a subclass may do anything in __iter__
        and not isinstance(loader.dataset, data.IterableDataset)
        and loader.batch_sampler is not None
        and not isinstance(loader.sampler, data.DistributedSampler)  # already split by the user
    )


class _DatasetSource:
    """Splits a map-style DataLoader between the workers, with no padding and no repeats."""

    fits_any_size = True

    def __init__(
        self,
        loader: data.DataLoader[Any],
        batch_size: int | None,
        shuffle: bool | None,
        runner: TorchRunner,
        training: bool,
        whole_batches: bool,
    ) -> None:
        """With `whole_batches`, each worker collates the global batch and then takes its rows."""
        self._loader, self.dataset = loader, loader.dataset
        self._worker_info, self._whole_batches = runner._worker_info, whole_batches
        sampler: Any = loader.sampler
        sizes = runner._strategy.gather(len(sampler if batch_size else loader))
        if len(set(sizes)) > 1:
            raise DataError(
                f"The data creator returned data sets of different sizes on the workers: {sizes}. "
                "Return the whole data set on each, since it is split for you."
            )
        is_random = type(sampler) is data.RandomSampler and not sampler.replacement
        is_stock = type(sampler) is data.SequentialSampler or is_random
        self._takes_every_row = is_stock and len(sampler) == len(sampler.data_source)
        self._plan = BatchPlan(
            rows=sizes[0],
            batch_size=batch_size or 1,
            shuffle=training and (is_random if shuffle is None else shuffle),
            drop_last=training and loader.drop_last,
            seed=runner._seed,
            rank=0 if whole_batches else runner.rank,
            workers=1 if whole_batches else runner.size,
            row_bytes=8,
        )
        self.steps = self._plan.steps
        self.can_seek = not loader.num_workers  # whose generators are out of reach

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[Share[Any]]:
        shares, filler = self._indices(epoch)
        shares, old, whole = shares[first_step:], self._loader, self._whole_batches
        loader = data.DataLoader(
            old.dataset,
            batch_sampler=[share or filler for share in shares],
            collate_fn=GlobalCollate(old.collate_fn, self._worker_info)
            if whole
            else old.collate_fn,
            num_workers=old.num_workers,
            pin_memory=old.pin_memory,
            timeout=old.timeout,
            worker_init_fn=old.worker_init_fn,
            multiprocessing_context=old.multiprocessing_context,
            prefetch_factor=old.prefetch_factor,
        )
        seed = derive_seed(self._plan.seed, epoch)
        batches = seeded_items(loader, seed, first_step) if whole else loader
        for share, batch in zip(shares, batches, strict=True):
            yield Share(batch, own_rows(len(share), self._worker_info)[1] if whole else len(share))

    def _indices(self, epoch: int) -> tuple[list[list[Any]], list[Any]]:
        """This worker's indices for each step, and those of a filler."""
        plan, loader = replace(self._plan, epoch=epoch), self._loader
        # Every worker draws the same from the user's own sampler, and takes its part.
        with seeded(derive_seed(plan.seed, epoch)):
            if loader.batch_size is None:
                batches = [list(batch) for batch in loader.batch_sampler or ()]
                filler = next((batch[:1] for batch in batches if batch), [])
                return [batch[plan.rank :: plan.workers] for batch in batches], filler
            order = range(plan.rows) if self._takes_every_row else list(loader.sampler)
        numbers: Iterator[np.ndarray] = (w.rows[b] for w in plan.windows() for b in w.batches)
        return [[order[n] for n in share.tolist()] for share in numbers], list(order[:1])

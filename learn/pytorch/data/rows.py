"""Rows from blocks as torch batches, also through a `collate_fn` or a sampler in the config."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from learn.data.batches import Share, TableSource, own_rows
from learn.data.columns import Batch
from learn.data.plan import derive_seed
from learn.distributed.worker_info import WorkerInfo
from learn.errors import DataError
from learn.pytorch.data import tensors
from learn.pytorch.seeding import seeded_items

if TYPE_CHECKING:
    from learn.pytorch.runner import TorchRunner


class Weighted(NamedTuple):
    batch: list[Any]
    weights: torch.Tensor


class GlobalCollate:
    """Collates a whole global batch, and returns this worker's rows of the result.

    So every worker's rows are padded as one process would pad them. A result that cannot be cut by
    rows, such as a packed sequence or a graph, is instead collated from the worker's own rows.
    """

    def __init__(self, collate: Callable[[Any], Any], worker_info: WorkerInfo) -> None:
        # Only these two numbers, since a DataLoader may pickle this for its own workers.
        self._collate, self._worker_info = (
            collate,
            WorkerInfo(rank=worker_info.rank, size=worker_info.size),
        )
        self._can_cut = worker_info.size > 1

    def __call__(self, samples: Any) -> Any:
        own, _ = own_rows(len(samples), self._worker_info)
        if self._can_cut:
            if tensors.has_row_axis(whole := self._collate(samples), len(samples)):
                return tensors.rows_of(whole, own, len(samples))
            self._can_cut = False
        return self._collate(samples[own])


class TensorSource:
    can_seek = fits_any_size = True

    def __init__(self, table: TableSource, runner: TorchRunner, whole_batches: bool) -> None:
        """`whole_batches` says that the table yields global batches, which are cut here."""
        self._table, self._floats = table, runner._floats
        self._worker_info, self._seed, self._whole_batches = (
            runner._worker_info,
            runner._seed,
            whole_batches,
        )
        self._collate = runner.config.get("collate_fn")
        self.steps = table.steps

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[Share[Any]]:
        shares = self._table.epoch(epoch, first_step)
        if not self._whole_batches:
            yield from (Share(self._converted(share.batch), share.rows) for share in shares)
            return
        worker_info, collate = self._worker_info, GlobalCollate(self._converted, self._worker_info)
        cut = (Share(collate(s.batch), own_rows(s.rows, worker_info)[1]) for s in shares)
        # A transform that draws random numbers must make the same batch on every worker.
        yield from seeded_items(cut, derive_seed(self._seed, epoch), first_step)

    def sampled(self, config: dict[str, Any], size: int, drop_last: bool) -> data.DataLoader[Any]:
        """A loader over all the rows, numbered in the data's order."""
        how: dict[str, Any] = {"batch_sampler": config.get("batch_sampler")}
        if how["batch_sampler"] is None:
            how = {"sampler": config["sampler"], "batch_size": size, "drop_last": drop_last}
        return data.DataLoader(_Numbered(self._table), collate_fn=self._converted, **how)

    def _converted(self, batch: Any) -> Any:
        if self._collate is not None:
            return self._collate(_samples(batch, self._floats))
        converted = tensors.from_batch(batch, self._floats)
        if batch.weight is None:
            return converted
        return Weighted(converted, torch.from_numpy(batch.weight))


class _Numbered(data.Dataset[Any]):
    def __init__(self, table: TableSource) -> None:
        self._table = table

    def __len__(self) -> int:
        return self._table.rows

    def __getitems__(self, indices: Sequence[Any]) -> Batch:
        numbers = np.array([int(index) for index in indices])
        if len(outside := numbers[(numbers < 0) | (numbers >= len(self))]):
            raise DataError(
                f"The sampler in config asks for row {outside[0]}, and the data has {len(self)}. "
                "It must give numbers from 0, over all the rows."
            )
        return self._table.take(numbers)


def for_predicting(runner: TorchRunner) -> Callable[[Batch], list[Any]]:
    """A collate function gets a label of 0 for each row, and what it makes of those is dropped."""
    collate, floats = runner.config.get("collate_fn"), runner._floats

    def converted(batch: Batch) -> list[Any]:
        if collate is None:
            return tensors.from_batch(batch, floats)
        try:
            *features, _ = collate([(*row, np.int64(0)) for row in _samples(batch, floats)])
        except Exception as error:
            raise DataError(
                f"config['collate_fn'] fails on rows to predict: {error!r}. It is given a list of "
                "(*features, 0), with 0 in place of the label, and must return (*features, "
                "labels). If it is only meant for a data creator, keep it under another key."
            ) from error
        return features

    return converted


def _samples(batch: Batch, floats: torch.dtype) -> list[tuple[Any, ...]]:
    """`(*features, target)` for each row, in NumPy."""
    columns = batch.features + ([batch.labels] if len(batch.labels) > 1 else batch.labels)
    kind = np.float64 if floats == torch.float64 else np.float32

    def cell(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        # A ragged row is a read-only view of its column.
        return value.astype({"f": kind, "i": np.int64}.get(value.dtype.kind, value.dtype))

    rows = range(len(next(tensors.leaves(columns))))
    return [tuple(tensors.mapped(lambda leaf, n=n: cell(leaf[n]), columns)) for n in rows]  # type: ignore[misc]

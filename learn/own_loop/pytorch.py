"""Gives a user's torch loop its process group, its distributed model and its data loader."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from learn.distributed.worker_info import WorkerInfo
from learn.own_loop.reader import ReadOptions, ShardReader
from learn.pytorch.data import tensors
from learn.pytorch.data.devices import device_of, prefetch_to_gpu, to_device
from learn.pytorch.strategy import join_group


def join(worker_info: WorkerInfo) -> None:
    host, _, port = worker_info.urls[0].rpartition(":")
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=port)
    if worker_info.threads is not None:
        torch.set_num_threads(worker_info.threads)
    device(worker_info)
    join_group(worker_info)


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    gc.collect()  # The sockets close only when the last model that holds the group is freed.


def device(worker_info: WorkerInfo) -> torch.device:
    return device_of(worker_info)


def wrap_in_ddp(model: nn.Module, worker_info: WorkerInfo, options: dict[str, Any]) -> nn.Module:
    """Wraps the model even on one worker, so that `.module` and its keys are always the same."""
    if isinstance(model, DistributedDataParallel):
        return model
    return DistributedDataParallel(model.to(device(worker_info)), **options)


def broadcast_weights(model: nn.Module, worker_info: WorkerInfo, hvd: ModuleType) -> nn.Module:
    hvd.broadcast_parameters(model.to(device(worker_info)).state_dict(), root_rank=0)
    return model


def is_from_a_peer(error: BaseException) -> bool:
    return isinstance(error, dist.DistError)


class Loader:
    """Stands in for a DataLoader. Each pass over it yields the next epoch's batches of tensors.

    It is neither a DataLoader nor a Dataset, because libraries would shard those a second time.
    """

    batch_sampler = None  # Lightning reads this from a validation loader that has a `sampler`.

    def __init__(
        self,
        reader: ShardReader,
        options: ReadOptions,
        *,
        epoch: int | None,
        first_step: int | None,
        device: torch.device | str,
    ) -> None:
        self._reader, self._epoch, self._first_step = reader, epoch, first_step
        self._device = torch.device(device)
        convert = partial(_to_tensor, pinned=self._device.type == "cuda")
        self._options = options.with_transform(partial(tensors.map_tensors, convert))
        if self._device.type == "cuda":
            stream = torch.cuda.Stream(self._device)
            to_gpu = partial(prefetch_to_gpu, device=self._device, stream=stream)
            self._options = replace(self._options, to_device=to_gpu)
        self._steps = reader.steps(options.batch_size, options.drop_last)

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        first_step, self._first_step = self._first_step, None
        batches = self._reader.read(self._options, self._epoch, first_step)
        if self._device.type in ("cpu", "cuda"):
            yield from batches
        else:
            yield from (to_device(batch, self._device) for batch in batches)

    def skip(self, batches: int) -> Loader:
        """Sets `first_step` for the next pass, for a trainer that learns it only as it resumes."""
        self._reader.check_first_step(batches)
        self._first_step = batches
        return self

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next pass. Hugging Face's and Lightning's trainers call it."""
        self._epoch = None
        self._reader.position.set_epoch(epoch)

    @property
    def sampler(self) -> Loader:
        """The loader itself, because Lightning looks for `set_epoch` on the sampler."""
        return self


def _to_tensor(leaf: Any, *, pinned: bool) -> Any:
    if isinstance(leaf, np.ndarray):
        if leaf.dtype.kind not in "biufc":
            return leaf.tolist()  # Text becomes a list, which is what tokenizers take.
        leaf = torch.from_numpy(np.require(leaf, requirements=["C", "W"]))
    return leaf.pin_memory() if pinned and torch.is_tensor(leaf) else leaf

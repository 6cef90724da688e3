"""Brings batches to a worker's GPU."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from learn.data.batches import BatchSource, Share
from learn.distributed.worker_info import WorkerInfo
from learn.errors import ArgumentError
from learn.pytorch.data import tensors


def device_of(worker_info: WorkerInfo) -> torch.device:
    if not worker_info.has_gpu:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ArgumentError(
            f"Worker {worker_info.rank} was given a GPU, but its torch "
            f"{torch.__version__} cannot use "
            "one. Install a CUDA build that suits the driver on every node, or leave use_gpu out."
        )
    torch.cuda.set_device(0)
    return torch.device("cuda", 0)


def moved(nest: Any, device: torch.device | str) -> Any:
    return _each(lambda thing: thing.to(device), nest)


def _each(move: Callable[[Any], Any], nest: Any) -> Any:
    """What has its own `to` stays whole: a packed sequence keeps its lengths on the CPU."""
    if hasattr(nest, "to") and not isinstance(nest, type):
        return move(nest)
    if isinstance(nest, Mapping):
        return {key: _each(move, member) for key, member in nest.items()}
    if isinstance(nest, list | tuple):
        return getattr(nest, "_make", type(nest))([_each(move, member) for member in nest])
    return nest


class OnGpu:
    """Copies each batch from pinned memory, on a stream of its own, while the last is in use."""

    def __init__(self, source: BatchSource[Any], device: torch.device) -> None:
        self.source, self._device, self._stream = source, device, torch.cuda.Stream(device)
        self.steps, self.can_seek = source.steps, source.can_seek
        self.fits_any_size = source.fits_any_size

    @property
    def dataset(self) -> Any:
        return self.source.dataset  # type: ignore[attr-defined]

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[Share[Any]]:
        yield from copied_ahead(self.source.epoch(epoch, first_step), self._device, self._stream)


def copied_ahead(
    shares: Iterator[Share[Any]], device: torch.device, stream: torch.cuda.Stream
) -> Iterator[Share[Any]]:
    """Takes each share one early, and copies it on `stream` while the last is in use."""

    def copy(leaf: Any) -> Any:
        if not torch.is_tensor(leaf) or leaf.is_cuda:
            return leaf
        return (leaf if leaf.is_sparse else leaf.pin_memory()).to(device, non_blocking=True)

    def send(share: Share[Any]) -> tuple[Share[Any], torch.cuda.Event]:
        with torch.cuda.stream(stream):
            batch = _each(copy, share.batch)
        return Share(batch, share.rows), stream.record_event()

    sent = map(send, shares)
    coming = next(sent, None)
    while coming is not None:
        (share, arrival), coming = coming, next(sent, None)
        computing = torch.cuda.current_stream(device)
        computing.wait_event(arrival)
        for leaf in tensors.leaves(share.batch):
            if torch.is_tensor(leaf) and leaf.is_cuda and not leaf.is_sparse:
                leaf.record_stream(computing)  # or its memory would be reused too early
        yield Share(moved(share.batch, device), share.rows)  # the rest, on this stream

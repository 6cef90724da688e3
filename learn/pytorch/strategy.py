"""How a torch runner talks to its peers: a few collectives, on which all else is built."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

# Now, and not when an optimizer first loads it: its functions keep the default group of that
# moment as a default argument, and the group's sockets then stay open after close().
import torch.distributed.nn

from learn.distributed.connections import Connections
from learn.distributed.reducer import Reducer
from learn.distributed.worker_info import WorkerInfo
from learn.errors import PeerError
from learn.pytorch.data.devices import device_of
from learn.pytorch.distributed.signed_pickles import sign_object_collectives


class Strategy:
    """One process on its own."""

    # Whether `sum_` notices a peer that waits in `all_reduce_array`, and does not wait with it.
    checks_collectives = True

    def __init__(self, worker_info: WorkerInfo) -> None:
        self.worker_info, self.device = worker_info, device_of(worker_info)
        if worker_info.threads is not None:
            torch.set_num_threads(worker_info.threads)

    def creating(self) -> AbstractContextManager[Any]:
        """Held while the user's creators run."""
        return nullcontext()

    def adopt(self, optimizer: torch.optim.Optimizer) -> None:
        """Takes out of a new optimizer any exchange of gradients that its creator has put in."""

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Leaves the sum over all workers in a contiguous tensor, the same bits on each.

        Its type must be one that NumPy has too, so not bfloat16.
        """

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Leaves rank 0's values in a contiguous tensor."""

    def gather(self, value: Any) -> list[Any]:
        """Every worker's value, by rank."""
        return [value]

    def all_reduce_array(self, array: np.ndarray) -> None:
        """Sums a small array in place. It raises OutOfStepError if a peer's has another size."""

    def all_gather_arrays(self, value: Any) -> list[Any]:
        """Does what `gather` does for arrays and plain values, with less delay in each step."""
        return [value]

    def close(self) -> None:
        """Leaves the group, so that a peer that waits in a collective gets an error."""


class ConnectedStrategy(Strategy):
    """A worker with orca's own connections to its peers, which every backend uses."""

    def __init__(self, worker_info: WorkerInfo) -> None:
        super().__init__(worker_info)
        self._connections = Connections(worker_info)
        self._join()
        self._reducer = Reducer(self._connections)

    def _join(self) -> None:
        """Joins the backend's group."""

    def gather(self, value: Any) -> list[Any]:
        return self._connections.all_gather(value)

    def all_reduce_array(self, array: np.ndarray) -> None:
        self._reducer.all_reduce(array)

    def all_gather_arrays(self, value: Any) -> list[Any]:
        return self._reducer.all_gather(value)

    def close(self) -> None:
        self._reducer.close()


class DistributedStrategy(ConnectedStrategy):
    """Sums on CPUs with a Reducer, and on GPUs with NCCL.

    It also makes torch.distributed's default group, so the user's code can run collectives.
    """

    title = "torch.distributed"

    def _join(self) -> None:
        self.checks_collectives = not self.worker_info.has_gpu
        with _blaming_peers():
            join_group(self.worker_info)

    def all_reduce(self, tensor: torch.Tensor) -> None:
        if tensor.is_cuda:
            with _blaming_peers():
                dist.all_reduce(tensor)
        else:
            self._reducer.all_reduce(tensor.detach().numpy())

    def broadcast(self, tensor: torch.Tensor) -> None:
        with _blaming_peers():  # as bytes, since Gloo lacks some types
            dist.broadcast(tensor.view(-1).view(torch.uint8), 0)

    def close(self) -> None:
        super().close()
        if dist.is_initialized():
            dist.destroy_process_group()


def join_group(worker_info: WorkerInfo) -> None:
    """Makes torch.distributed's default group."""
    sign_object_collectives(worker_info.secret)
    host, _, port = worker_info.urls[0].rpartition(":")
    timeout, listener = timedelta(seconds=worker_info.timeout), None
    if worker_info.rank == 0:  # left to itself, the store listens on every interface
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, int(port)), family=family).detach()
    store = dist.TCPStore(
        host, int(port), worker_info.size, worker_info.rank == 0, timeout, master_listen_fd=listener
    )
    if worker_info.has_gpu and ipaddress.ip_address(host).is_loopback:  # NCCL would avoid loopback
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    backend = "cpu:gloo,cuda:nccl" if worker_info.has_gpu else "gloo"
    dist.init_process_group(
        backend, store=store, rank=worker_info.rank, world_size=worker_info.size, timeout=timeout
    )


@contextmanager
def _blaming_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerError(f"Another worker did not take part in a collective: {error}") from None

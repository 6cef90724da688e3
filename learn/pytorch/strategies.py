"""How a torch runner talks to its peers: three collectives, on which all else is built."""

import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import reduce
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

# Now, and not when an optimizer first loads it: its functions keep the default group of that
# moment as a default argument, and the group's sockets then stay open after close().
import torch.distributed.nn

from learn.errors import PeerError
from learn.pytorch.devices import device_of
from learn.pytorch.shared_sum import SharedSum
from learn.seat import Seat

# Up to this many bytes sent, an exchange costs mostly its latency.
_DIRECT_BYTES = 1 << 19
_TAG = 0x0CA  # apart from the user's own messages


class Strategy:
    """One process on its own."""

    def __init__(self, seat: Seat) -> None:
        self.seat, self.device = seat, device_of(seat)
        if seat.threads is not None:
            torch.set_num_threads(seat.threads)

    def creating(self) -> AbstractContextManager[Any]:
        """Held while the user's creators run."""
        return nullcontext()

    def adopt(self, optimizer: torch.optim.Optimizer) -> None:
        """Takes out of a new optimizer any exchange of gradients that its creator has put in."""

    def sum_(self, tensor: torch.Tensor) -> None:
        """Leaves the sum over all workers in a contiguous tensor, the same bits on each."""

    def broadcast_(self, tensor: torch.Tensor) -> None:
        """Leaves rank 0's values in a contiguous tensor."""

    def gather(self, value: Any) -> list[Any]:
        """Every worker's value, by rank."""
        return [value]

    def close(self) -> None:
        """Leaves the group, so that a peer that waits in a collective gets an error."""


class Distributed(Strategy):
    """Gloo, and NCCL for tensors on a GPU. It is the default group, so users' code can use it."""

    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        with _blaming_peers():
            join_group(seat)
        self._life = ExitStack()
        self._team, self._leaders = SharedSum.join(seat, self.gather, self._life)
        self._between: Any = None  # the leaders' group, unless that is the default one
        if 1 < len(self._leaders) < seat.size:
            with _blaming_peers():
                self._between = dist.new_group(
                    self._leaders, timedelta(seconds=seat.timeout), "gloo"
                )

    def sum_(self, tensor: torch.Tensor) -> None:
        """Through shared memory inside each node, and through Gloo between one worker of each."""
        if tensor.is_cuda:
            with _blaming_peers():
                dist.all_reduce(tensor)
            return
        if self._team is not None:
            self._team.sum_(tensor)
        if len(self._leaders) == 1:
            return
        if self.seat.rank in self._leaders:
            with _blaming_peers():
                if tensor.nbytes * (len(self._leaders) - 1) > _DIRECT_BYTES:
                    dist.all_reduce(tensor, group=self._between)
                else:
                    self._sum_directly(tensor)
        if self._team is not None:
            self._team.broadcast_(tensor)

    def _sum_directly(self, tensor: torch.Tensor) -> None:
        """Each leader sends to all: one trip, where Gloo's ring takes several."""
        own = self.seat.rank
        others = {rank: torch.empty_like(tensor) for rank in self._leaders if rank != own}
        transfers = [dist.irecv(part, rank, tag=_TAG) for rank, part in others.items()]
        transfers += [dist.isend(tensor, rank, tag=_TAG) for rank in others]
        parts = [others.get(rank, tensor) for rank in self._leaders]
        for transfer in filter(None, transfers):
            transfer.wait()
        torch.add(reduce(torch.add, parts[:-1]), parts[-1], out=tensor)  # in rank order on each

    def broadcast_(self, tensor: torch.Tensor) -> None:
        with _blaming_peers():  # as bytes, since Gloo lacks some types
            dist.broadcast(tensor.view(-1).view(torch.uint8), 0)

    def gather(self, value: Any) -> list[Any]:
        own = cloudpickle.dumps(value)
        gathered = [b""] * self.seat.size
        with _blaming_peers():
            dist.all_gather_object(gathered, own)
        return [cloudpickle.loads(content) for content in gathered]

    def close(self) -> None:
        self._team = self._between = None
        self._life.close()
        if dist.is_initialized():
            dist.destroy_process_group()


def join_group(seat: Seat) -> None:
    """Makes torch.distributed's default group."""
    host, _, port = seat.urls[0].rpartition(":")
    timeout, listener = timedelta(seconds=seat.timeout), None
    if seat.rank == 0:  # left to itself, the store listens on every interface
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, int(port)), family=family).detach()
    store = dist.TCPStore(
        host, int(port), seat.size, seat.rank == 0, timeout, master_listen_fd=listener
    )
    backend = "cpu:gloo,cuda:nccl" if seat.has_gpu else "gloo"
    dist.init_process_group(
        backend, store=store, rank=seat.rank, world_size=seat.size, timeout=timeout
    )


@contextmanager
def _blaming_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerError(f"Another worker did not take part in a collective: {error}") from None

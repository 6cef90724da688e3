"""One worker, as the code that runs in it sees it."""

import os
import queue
import socket
import threading
from dataclasses import dataclass
from typing import Any

import psutil

from ray_context import object_store

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class WorkerSlot:
    """Where a worker stands in its group. Ranks on one node are consecutive."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    node_rank: int
    cores: int
    ip: str  # loopback when the whole group is on one node
    gpus: int = 0


class Worker:
    """Holds the hosted object, and is its link to the driver."""

    slot: WorkerSlot
    interface: str  # the network interface that holds `place.ip`

    def __init__(self) -> None:
        self.instance: Any = None
        self.outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.stopping = threading.Event()

    def assign(self, slot: WorkerSlot) -> None:
        self.slot = slot
        for pool in ("OMP", "MKL", "OPENBLAS"):
            os.environ[f"{pool}_NUM_THREADS"] = str(slot.cores)
        if not slot.gpus:
            # Ray leaves every GPU visible to an actor that asked for none, and TensorFlow takes
            # all the memory of each one that it sees.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        # Gloo otherwise goes by the host name, which often resolves to loopback.
        self.interface = os.environ.get("GLOO_SOCKET_IFNAME") or _interface_of(slot.ip)
        if self.interface:
            os.environ["GLOO_SOCKET_IFNAME"] = self.interface

    def free_url(self) -> str:
        """An `ip:port` that this worker can listen on and its peers can reach."""
        family = socket.AF_INET6 if ":" in self.slot.ip else socket.AF_INET
        with socket.create_server((self.slot.ip, 0), family=family) as probe:
            return f"{self.slot.ip}:{probe.getsockname()[1]}"

    def fetch(self, ref: Any) -> Any:
        return object_store.get(ref)

    def send(self, message: Any) -> None:
        self.outbox.put(message)

    def stop_requested(self) -> bool:
        return self.stopping.is_set()


def _interface_of(ip: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == ip for address in addresses):
            return name
    return ""

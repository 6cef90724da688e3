"""What a worker knows about itself and its group."""

import socket
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class WorkerInfo:
    """A worker's rank and resources, and how to reach its peers. The defaults are one process."""

    rank: int = 0
    size: int = 1  # the world size
    local_rank: int = 0
    threads: int | None = None  # None leaves the process's own setting alone
    has_gpu: bool = False  # If so, it is the first GPU that the process sees.
    urls: tuple[str, ...] = ()  # an `ip:port` that each worker may use, by rank
    listener: socket.socket | None = None  # listens at this worker's URL until its peers connect
    secret: bytes = field(default=b"", repr=False)  # with which the peers authenticate each other
    timeout: float = 1800.0  # seconds that a collective may wait for a peer

"""A runner's place among its peers."""

import socket
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class WorkerInfo:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    threads: int | None = None  # None leaves the process's own setting alone
    has_gpu: bool = False  # the first that the process sees
    urls: tuple[str, ...] = ()  # an `ip:port` that each worker may use, by rank
    listener: socket.socket | None = None  # open at this worker's URL, until its peers connect
    secret: bytes = field(default=b"", repr=False)  # the group's, by which peers know each other
    timeout: float = 1800.0  # seconds that a collective may wait for a peer

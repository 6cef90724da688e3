"""A runner's place among its peers."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Seat:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    threads: int | None = None  # None leaves the process's own setting alone
    has_gpu: bool = False  # the first that the process sees
    urls: tuple[str, ...] = ()  # a free `ip:port` of each worker, by rank
    timeout: float = 1800.0  # seconds that a collective may wait for a peer

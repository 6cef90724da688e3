"""Sums arrays through shared memory, among the workers of one node.

Each worker copies its array into its slot, tells every peer through a pipe, and when it has heard
from all adds the slots in rank order. Two sets of slots take turns, so none is overwritten while a
slower peer reads it. The memory and the pipes have no names, so nothing outlives the processes, and
a peer that dies closes its pipes.
"""

from __future__ import annotations

import mmap
import os
import select
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from learn.distributed.connections import collective_error, label_of, poll_timeout
from learn.distributed.worker_info import WorkerInfo
from learn.errors import OutOfStepError
from learn.machine import usable_cores

SWITCH = "ORCA_SHARED_MEMORY"
_SET_BYTES = 8 << 20  # of all the slots of a set. A larger array goes a part at a time
# Where a worker would read more than this from its peers, each adds only its own stretch.
_READ_BYTES = 1 << 20
_NOTE_BYTES = 8
# A peer is seldom later than this, and a core that goes to sleep is slow to wake.
_SPIN_SECONDS = 0.0005


class _Handle(NamedTuple):
    """A descriptor of one process, which another of the same user can open."""

    path: str
    identity: tuple[str, int, int]

    @staticmethod
    def of(descriptor: int) -> _Handle:
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
        return _Handle(path, _identity(path))

    def open(self, flags: int, stack: ExitStack) -> int:
        if _identity(self.path) != self.identity:
            raise FileNotFoundError("another machine or container has a process of that number")
        return _owned(os.open(self.path, flags), stack)


class SharedSum:
    """Collectives among the workers of one node, on flat and contiguous arrays."""

    def __init__(
        self,
        worker_info: WorkerInfo,
        ranks: list[int],
        memory: int,
        inboxes: list[int],
        outboxes: list[int],
    ) -> None:
        self._place, self._worker_info = ranks.index(worker_info.rank), worker_info
        self._outboxes, self._inboxes = outboxes, {inbox: select.poll() for inbox in inboxes}
        for inbox, waiting in self._inboxes.items():
            waiting.register(inbox, select.POLLIN)
        has_own_cores = len(ranks) * (worker_info.threads or 1) <= usable_cores()
        self._spin_seconds = _SPIN_SECONDS if has_own_cores else 0.0
        self._capacity = _capacity(len(ranks))
        slots = np.frombuffer(mmap.mmap(memory, 0), np.uint8)
        sets, self._turn = slots.reshape(2, len(ranks), self._capacity), 0
        self._slots = lru_cache(16)(partial(_views, sets))

    @staticmethod
    def join(
        worker_info: WorkerInfo, gather: Callable[[Any], list[Any]], life: ExitStack
    ) -> tuple[SharedSum | None, list[int]]:
        """Returns this node's SharedSum, and each node's first rank. Closing `life` leaves it.

        If a worker cannot take part, its node gets None, and each of its workers counts as a node.
        """
        nodes = gather(_node(worker_info))
        ranks = [rank for rank, node in enumerate(nodes) if node == nodes[worker_info.rank]]
        peers = [rank for rank in ranks if rank != worker_info.rank]
        with ExitStack() as kept, ExitStack() as lent:
            offer, joined, inboxes = None, None, []
            with suppress(OSError):
                if peers and os.environ.get(SWITCH) != "0":
                    # Not memfd_create, which conda's Python lacks.
                    file = lent.enter_context(tempfile.TemporaryFile(dir="/dev/shm"))
                    memory, doors = file.fileno(), {}
                    if (
                        worker_info.rank == ranks[0]
                    ):  # now: a page that cannot be had later is a crash
                        os.posix_fallocate(memory, 0, 2 * len(ranks) * _capacity(len(ranks)))
                    for peer in peers:
                        inbox, door = os.pipe()
                        inboxes.append(_owned(inbox, kept))
                        doors[peer] = _Handle.of(_owned(door, lent))
                    offer = _Handle.of(memory), doors
            offers = gather(offer)
            with suppress(OSError):
                if all(offers[rank] is not None for rank in ranks):
                    outboxes = [
                        offers[p][1][worker_info.rank].open(os.O_WRONLY, kept) for p in peers
                    ]
                    memory = offers[ranks[0]][0].open(os.O_RDWR, lent)
                    joined = SharedSum(worker_info, ranks, memory, inboxes, outboxes)
            outcomes = zip(nodes, gather(joined is not None), strict=True)
            apart = {node for node, has_joined in outcomes if not has_joined}
            leaders = [r for r, node in enumerate(nodes) if node in apart or nodes.index(node) == r]
            if nodes[worker_info.rank] in apart:
                return None, leaders
            life.push(kept.pop_all())
            return joined, leaders

    def all_reduce(self, array: np.ndarray) -> None:
        """Replaces the array's values with their sums over the node's workers."""
        for part in self._parts(array):
            slots = self._next_slots(part)
            slots[self._place][:] = part
            self._meet(array)
            if len(slots) == 2 or part.nbytes * (len(slots) - 1) <= _READ_BYTES:
                add_in_order(slots, out=part)
                continue
            stretches = [np.array_split(slot, len(slots))[self._place] for slot in slots]
            add_in_order(stretches, out=stretches[0])
            self._meet(array)
            part[:] = slots[0]

    def broadcast(self, array: np.ndarray) -> None:
        """Replaces the array's values with those of the node's first rank."""
        for part in self._parts(array):
            slot = self._next_slots(part)[0]
            if not self._place:
                slot[:] = part
            self._meet(array)
            if self._place:
                part[:] = slot

    def _parts(self, array: np.ndarray) -> list[np.ndarray]:
        if array.nbytes <= self._capacity:
            return [array]
        length = self._capacity // array.itemsize
        return [array[start : start + length] for start in range(0, len(array), length)]

    def _next_slots(self, part: np.ndarray) -> list[np.ndarray]:
        """Returns the other set of slots, by rank, each with the part's length and type."""
        self._turn = 1 - self._turn
        return self._slots(self._turn, part.nbytes, part.dtype)

    def _meet(self, array: np.ndarray) -> None:
        note = label_of(array).to_bytes(_NOTE_BYTES)
        for outbox in self._outboxes:
            with suppress(BrokenPipeError):  # its pipe to us tells the same
                os.write(outbox, note)
        until = time.perf_counter() + self._spin_seconds
        for inbox, waiting in self._inboxes.items():
            while time.perf_counter() < until and not waiting.poll(0):
                os.sched_yield()
            if not waiting.poll(poll_timeout(self._worker_info)):
                raise collective_error(f"it was silent for {self._worker_info.timeout:g} s")
            if not (theirs := os.read(inbox, _NOTE_BYTES)):
                raise collective_error("it has left")
            if theirs != note:
                raise collective_error("its tensor has another size", OutOfStepError)


def _views(sets: np.ndarray, turn: int, nbytes: int, kind: np.dtype) -> list[np.ndarray]:
    return list(sets[turn, :, :nbytes].view(kind))


def add_in_order(terms: Sequence[np.ndarray], out: np.ndarray) -> None:
    """Adds two or more arrays from first to last. `out` may be one of the first two."""
    with np.errstate(all="ignore"):  # Overflow is normal when fp16's loss scale is too high.
        np.add(terms[0], terms[1], out=out)
        for term in terms[2:]:
            out += term


def _capacity(workers: int) -> int:
    return _SET_BYTES // workers // mmap.PAGESIZE * mmap.PAGESIZE


def _node(worker_info: WorkerInfo) -> object:
    """Equal for workers that have one address, and see each other's processes."""
    try:
        return worker_info.urls[worker_info.rank].rpartition(":")[0], _identity("/proc/self/ns/pid")
    except OSError:
        return worker_info.rank


def _identity(path: str) -> tuple[str, int, int]:
    status = os.stat(path)
    return Path("/proc/sys/kernel/random/boot_id").read_text(), status.st_dev, status.st_ino


def _owned(descriptor: int, stack: ExitStack) -> int:
    stack.callback(os.close, descriptor)
    return descriptor

"""Why a worker's process is gone, which Ray does not say, and whether its node went with it."""

from __future__ import annotations

import os
import re
import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import ray
from ray.exceptions import OutOfMemoryError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_context import ray_nodes
from ray_context.workers import heartbeat

_ASK_SECONDS = 10.0
_TAIL_BYTES = 1 << 16
_EXIT_NOTE = "orca: exiting with code"
_FATAL = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating": signal.SIGFPE,
}
_LESS_MEMORY = "Lower batch_size, or give the node more memory."


@dataclass(frozen=True)
class Identity:
    """What a worker tells of itself while it lives."""

    ip: str
    node: str
    log: str
    memory_kills: int
    server: heartbeat.Address = ("", 0)

    @staticmethod
    def own() -> Identity:
        context, ip = ray.get_runtime_context(), ray.util.get_node_ip_address()
        log = os.path.realpath("/proc/self/fd/2")
        server = heartbeat.address_of(str(context.get_actor_id()))
        return Identity(ip, context.get_node_id(), log, _memory_kills(), server)


def note_exits() -> None:
    """Has this process write its exit code to its log. Its parent, the raylet, discards it."""
    leave, pid = os._exit, os.getpid()

    def noted(status: int) -> NoReturn:
        if os.getpid() == pid:
            with suppress(OSError):
                os.write(2, f"\n{_EXIT_NOTE} {status}\n".encode())
        leave(status)

    os._exit = noted


def cause(worker: Identity, error: RayError | None) -> str | None:
    """`error` is Ray's report. A worker that only fell silent has none, and may have no cause."""
    if isinstance(error, OutOfMemoryError):
        return f"Ray ended it because its node, {worker.ip}, ran out of memory. {_LESS_MEMORY}"
    nodes = [node for node in ray_nodes.live_nodes() if node["NodeID"] == worker.node]
    if not any(map(ray_nodes.is_reachable, nodes)):
        return f"its node, {worker.ip}, was lost."
    if error is None:
        return None
    there = NodeAffinitySchedulingStrategy(worker.node, False)
    asked = ray.remote(_remains).options(num_cpus=0, scheduling_strategy=there).remote(worker.log)
    try:
        return describe(worker, *ray.get(asked, timeout=_ASK_SECONDS), str(error))
    except RayError:
        ray.cancel(asked, force=True)
        return f"its node, {worker.ip}, no longer answers. Ray reported: {error}"


def describe(worker: Identity, log: str, memory_kills: int, report: str) -> str:
    if code := re.search(rf"{_EXIT_NOTE} (-?\d+)", log):
        return f"it ended with exit code {code[1]}."
    for words, number in _FATAL.items():
        if f"Fatal Python error: {words}" in log or f"*** {number.name} received" in log:
            return (
                f"it crashed with {number.name} (exit code {128 + number}). Its log is "
                f"{worker.log} on {worker.ip}."
            )
    if "SIGTERM" in report or "*** SIGTERM received" in log:
        return "it was ended with SIGTERM (exit code 143)."
    if memory_kills > worker.memory_kills:
        return f"it was killed (exit code 137), and {worker.ip} ran out of memory. {_LESS_MEMORY}"
    if "ray.kill" in report:
        return "it was ended with ray.kill."
    return "it ended without a word, as after SIGKILL (exit code 137)."


def _remains(log: str) -> tuple[str, int]:
    """Runs on the worker's node."""
    tail = b""
    if os.path.isfile(log):
        with suppress(OSError), open(log, "rb") as file:
            file.seek(max(0, os.path.getsize(log) - _TAIL_BYTES))
            tail = file.read()
    return tail.decode(errors="replace"), _memory_kills()


def _memory_kills() -> int:
    """How many processes the kernel has ended for lack of memory, a container's included."""
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0

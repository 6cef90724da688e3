"""Turns the death of the driver's own raylet or GCS into an exception.

Ray's client library ends the whole process, with no exception, in two cases: when it uses the
object store of a dead raylet, and when the GCS has not answered for a minute. So every call into
Ray first checks that both are alive, and `ray_defaults` lifts the limit of a minute.
"""

import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

from ray._private import ray_constants, state, worker

from ray_context.errors import RayLostError
from ray_context.runtime.ray_defaults import replaced

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 2.0
_PF_EXITING = 0x4  # the kernel's flag for a thread that is exiting
# How long the raylet outlives the GCS, so that calls which are using its object store can finish.
_DRAIN_SECONDS = 3.0
# Ray's functions call one of these methods before they use the raylet or the GCS.
_ENTRY_POINTS = (
    (worker.global_worker, "check_connected"),
    (state.state, "_connect_and_get_accessor"),
)


class _Head:
    """The raylet and the GCS that ray.init has just started."""

    def __init__(self) -> None:
        self._node = cast(Any, worker._global_node)
        self._raylet = self._process(ray_constants.PROCESS_TYPE_RAYLET)
        self._gcs = self._process(ray_constants.PROCESS_TYPE_GCS_SERVER)
        self._logs = self._node.get_logs_dir_path()
        self._loss: str | None = None

    def _process(self, kind: str) -> subprocess.Popen[bytes]:
        return self._node.all_processes[kind][0].process

    def loss(self) -> str | None:
        """Describes the first of the two processes to have died, or gives None if both live."""
        if worker.global_worker.node is not self._node:  # the program has called ray.shutdown
            return None
        for name, process in (("raylet", self._raylet), ("GCS", self._gcs)):
            if self._loss is None and _is_ending(process):
                self._loss = (
                    f"Ray's {name} on this machine has died{_exit_code(process)}. Its log is in "
                    f"{self._logs}."
                )
                self._give_up()
        return self._loss

    def _give_up(self) -> None:
        # Told by the GCS that the node is dead, the driver would write errors to the object store.
        self._gcs.kill()
        # Ray's log threads and its hook for uncaught exceptions would call the GCS without end.
        worker.global_worker.threads_stopped.set()
        if sys.excepthook is worker.custom_excepthook:
            sys.excepthook = worker.normal_excepthook

    def watch(self, stopped: threading.Event) -> None:
        """Notices a death while the driver is idle, and then ends the raylet and its workers."""
        while self.loss() is None:
            if stopped.wait(_POLL_SECONDS):
                return
        if not stopped.wait(_DRAIN_SECONDS):
            self._raylet.kill()


def _is_ending(process: subprocess.Popen[bytes]) -> bool:
    """Whether the process has begun to exit. Popen.poll is too late: it waits for every thread."""
    try:
        fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return process.poll() is not None
    flags, pending_signals = int(fields[6]), int(fields[28])  # as proc(5) lists them, from `state`
    return bool(flags & _PF_EXITING or pending_signals & (1 << (signal.SIGKILL - 1)))


def _exit_code(process: subprocess.Popen[bytes]) -> str:
    with suppress(subprocess.TimeoutExpired):
        status = process.wait(_EXIT_SECONDS)
        return f" with exit code {status if status >= 0 else 128 - status}"
    return ""


_head: _Head | None = None


@contextmanager
def watching() -> Iterator[None]:
    """Guards the Ray that this process has just started. Leave the block before ray.shutdown."""
    global _head
    _head, stopped = _Head(), threading.Event()
    watcher = threading.Thread(target=_head.watch, args=(stopped,), name="orca-head", daemon=True)
    watcher.start()
    try:
        with ExitStack() as stack:
            for owner, name in _ENTRY_POINTS:
                stack.enter_context(replaced(owner, name, partial(_checked, getattr(owner, name))))
            yield
    finally:
        _head = None
        stopped.set()
        watcher.join()


def is_lost() -> bool:
    """Whether the raylet or the GCS that the context started has died."""
    return (head := _head) is not None and head.loss() is not None


def check() -> None:
    """Raises RayLostError if the raylet or the GCS that the context started has died."""
    if (head := _head) is not None and (loss := head.loss()):
        raise RayLostError(
            f"{loss} Estimators keep their state. Call init_orca_context again to start a new Ray."
        )


def _checked(method: Callable[[], Any]) -> Any:
    check()
    return method()

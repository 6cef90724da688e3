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
from ray_context.runtime.ray_defaults import override_attribute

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


class _HeadMonitor:
    """Watches the raylet and the GCS that ray.init has just started."""

    def __init__(self) -> None:
        self._node = cast(Any, worker._global_node)
        self._raylet = self._process(ray_constants.PROCESS_TYPE_RAYLET)
        self._gcs = self._process(ray_constants.PROCESS_TYPE_GCS_SERVER)
        self._logs = self._node.get_logs_dir_path()
        self._loss: str | None = None

    def _process(self, kind: str) -> subprocess.Popen[bytes]:
        return self._node.all_processes[kind][0].process

    def loss(self) -> str | None:
        """Describes the first of the two processes to have died, or returns None if both live."""
        if worker.global_worker.node is not self._node:  # the program has called ray.shutdown
            return None
        for name, process in (("raylet", self._raylet), ("GCS", self._gcs)):
            if self._loss is None and _is_exiting(process):
                self._loss = (
                    f"Ray's {name} on this machine has died{_exit_code_text(process)}. Its log is "
                    f"in {self._logs}."
                )
                self._disconnect()
        return self._loss

    def _disconnect(self) -> None:
        # Once the GCS reported the node as dead, the driver would write errors to the object store.
        self._gcs.kill()
        # Ray's log threads and its hook for uncaught exceptions would retry the GCS forever.
        worker.global_worker.threads_stopped.set()
        if sys.excepthook is worker.custom_excepthook:
            sys.excepthook = worker.normal_excepthook

    def watch(self, stopped: threading.Event) -> None:
        """Notices a death while the driver is idle, and then kills the raylet and its workers."""
        while self.loss() is None:
            if stopped.wait(_POLL_SECONDS):
                return
        if not stopped.wait(_DRAIN_SECONDS):
            self._raylet.kill()


def _is_exiting(process: subprocess.Popen[bytes]) -> bool:
    """Returns whether the process has begun to exit. Popen.poll waits for all its threads."""
    try:
        fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return process.poll() is not None
    # See proc(5). The first of these fields is `state`.
    flags, pending_signals = int(fields[6]), int(fields[28])
    return bool(flags & _PF_EXITING or pending_signals & (1 << (signal.SIGKILL - 1)))


def _exit_code_text(process: subprocess.Popen[bytes]) -> str:
    with suppress(subprocess.TimeoutExpired):
        status = process.wait(_EXIT_SECONDS)
        return f" with exit code {status if status >= 0 else 128 - status}"
    return ""


_monitor: _HeadMonitor | None = None


@contextmanager
def monitoring() -> Iterator[None]:
    """Monitors the Ray that this process has just started. Leave the block before ray.shutdown."""
    global _monitor
    _monitor, stopped = _HeadMonitor(), threading.Event()
    watcher = threading.Thread(
        target=_monitor.watch, args=(stopped,), name="orca-head", daemon=True
    )
    watcher.start()
    try:
        with ExitStack() as stack:
            for owner, name in _ENTRY_POINTS:
                guarded = partial(_call_unless_lost, getattr(owner, name))
                stack.enter_context(override_attribute(owner, name, guarded))
            yield
    finally:
        _monitor = None
        stopped.set()
        watcher.join()


def is_lost() -> bool:
    """Returns whether the raylet or the GCS that the context started has died."""
    return (monitor := _monitor) is not None and monitor.loss() is not None


def raise_if_lost() -> None:
    """Raises RayLostError if the raylet or the GCS that the context started has died."""
    if (monitor := _monitor) is not None and (loss := monitor.loss()):
        raise RayLostError(
            f"{loss} Estimators keep their state. Call init_orca_context again to start a new Ray."
        )


def _call_unless_lost(method: Callable[[], Any]) -> Any:
    raise_if_lost()
    return method()

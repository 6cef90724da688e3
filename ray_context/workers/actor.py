"""The Ray actor behind a worker. Calls run in a thread, so the actor answers while they do."""

import contextlib
import io
import os
import queue
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TextIO

from ray_context.workers import exit_reason
from ray_context.workers.messages import ErrorReport, OutputLine, ReturnValue, WarningReport
from ray_context.workers.stale_modules import any_modified
from ray_context.workers.worker import Worker, WorkerSlot

_POLL_SECONDS = 0.25


class Host:
    def __init__(self) -> None:
        self._born = time.time()
        self._worker = Worker()
        exit_reason.note_exits()
        # Always the same thread: frameworks keep thread counts and modes for each thread.
        self._thread = ThreadPoolExecutor(1, "worker")
        # Replaced for good, since logging handlers keep the stream that they first saw.
        sys.stdout = _Lines("stdout", sys.stdout, self._worker)
        sys.stderr = _Lines("stderr", sys.stderr, self._worker)

    def identity(self) -> exit_reason.Identity:
        return exit_reason.Identity.own()

    def assign(self, slot: WorkerSlot) -> None:
        self._worker.assign(slot)

    def code_is_current(self) -> bool:
        """False once the file of a module that this process imported has been edited."""
        return not any_modified(self._born)

    def start(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """Begins `function(worker, *args)`. Its last message is a Returned or a Raised."""
        self._worker.stopping.clear()
        self._thread.submit(self._run, function, args)

    def poll(self, stop: bool) -> list[Any]:
        if stop:
            self._worker.stopping.set()
        # LLVM's OpenMP, which conda's torch uses, leaves this behind when the process is killed.
        with contextlib.suppress(OSError):
            os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}")
        messages = []
        with contextlib.suppress(queue.Empty):
            messages.append(self._worker.outbox.get(timeout=_POLL_SECONDS))
            while True:
                messages.append(self._worker.outbox.get_nowait())
        return messages

    def invoke(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of the hosted object, for those who hold a RemoteWorker."""
        return self._thread.submit(getattr(self._worker.instance, method), *args, **kwargs).result()

    def _run(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        outcome: ReturnValue | ErrorReport
        with warnings.catch_warnings():
            warnings.showwarning = self._forward_warning
            try:
                outcome = ReturnValue(function(self._worker, *args))
            except BaseException as error:  # also sys.exit(), which would end only this thread
                outcome = ErrorReport.of(error)
        self._worker.send(outcome)

    def _forward_warning(
        self, message: Warning | str, category: type[Warning], *_: Any, **__: Any
    ) -> None:
        builtin = next(kind for kind in category.__mro__ if kind.__module__ == "builtins")
        self._worker.send(WarningReport(builtin, str(message)))


class _Lines(io.TextIOBase):
    """A text stream that sends each finished line to the driver."""

    def __init__(self, name: str, log: TextIO, worker: Worker) -> None:
        self._name, self._log, self._worker = name, log, worker
        self._pid = os.getpid()
        self._unfinished = ""

    def write(self, text: str) -> int:
        if os.getpid() != self._pid:  # a forked loader process, whose outbox nobody reads
            return self._log.write(text)
        *lines, unfinished = (self._unfinished + text).split("\n")
        # A carriage return redraws the line, so only its last state counts.
        self._unfinished = unfinished[max(0, unfinished.rfind("\r", 0, -1)) :]
        for line in lines:
            self._worker.send(OutputLine(self._name, line.rstrip("\r").rpartition("\r")[2]))
        return len(text)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._log.fileno()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return "utf-8"

"""Makes SIGTERM stop the driver as Ctrl-C does, and then exit with status 143.

YARN and Kubernetes send SIGTERM when they preempt a job. Python's default action ends the process
without any cleanup, and Ray's handler aborts it after three seconds.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakSet

EXIT_STATUS = 128 + signal.SIGTERM
# One request often arrives twice, for example once for the process and once for its group. For
# this long, a repeat does not interrupt the cleanup that the first one began.
_CLEANUP_SECONDS = 30.0

_received_at = -math.inf
_interrupted_threads: WeakSet[threading.Thread] = WeakSet()


class Terminated(SystemExit, KeyboardInterrupt):
    """Raised on SIGTERM. Code that handles Ctrl-C handles it too; uncaught, it exits with 143."""

    def __init__(self, code: int = EXIT_STATUS) -> None:
        super().__init__(code)


def install() -> None:
    """Handles SIGTERM from now on, unless the program has a handler of its own."""
    handler = signal.getsignal(signal.SIGTERM)
    # The program may have called ray.init itself, which always sets a handler.
    is_ray_handler = getattr(handler, "__module__", None) == "ray._private.worker"
    if _in_main_thread() and (handler == signal.SIG_DFL or is_ray_handler):
        signal.signal(signal.SIGTERM, _handle)


def uninstall() -> None:
    """Restores the default action, unless the program has set a handler since `install`."""
    if _in_main_thread() and signal.getsignal(signal.SIGTERM) is _handle:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def raise_if_terminated() -> None:
    """Raises Terminated on any other thread, since Python runs handlers only on the main one."""
    if threading.current_thread() in _interrupted_threads:
        raise Terminated


@contextmanager
def preserving_exit_status() -> Iterator[None]:
    """Raises Terminated again where ray.get or ray.wait has replaced it with KeyboardInterrupt."""
    start = time.monotonic()
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if _received_at >= start and not isinstance(interrupt, Terminated):
            raise Terminated from None
        raise


@contextmanager
def deferring_interrupts() -> Iterator[None]:
    """Holds Ctrl-C and SIGTERM back until the block has ended. The block must not wait."""
    arrived: list[int] = []
    with ExitStack() as stack:
        stack.callback(lambda: list(map(signal.raise_signal, arrived)))
        for number in (signal.SIGINT, signal.SIGTERM) if _in_main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                stack.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, frame: arrived.append(number))
        yield


def _handle(number: int, frame: object) -> None:
    global _received_at
    if time.monotonic() - _received_at > _CLEANUP_SECONDS:
        _received_at = time.monotonic()
        _interrupted_threads.update(set(threading.enumerate()) - {threading.main_thread()})
        raise Terminated


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


# multiprocessing ends its forked children with SIGTERM, and expects them to end at once.
os.register_at_fork(after_in_child=uninstall)

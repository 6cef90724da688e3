"""Limits how long a call to a store's client is waited for. Some clients retry for 15 minutes."""

import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from learn.errors import ArgumentError
from ray_context import background

_T = TypeVar("_T")
# Returns a count, such as of uploaded bytes, that grows while a call makes progress.
ProgressCounter = Callable[[], int]

_VARIABLE = "ORCA_STORAGE_TIMEOUT"
_DEFAULT_SECONDS = 60

# Threads are reused, because py4j opens a connection to Spark's JVM for each one. A thread is
# represented by the queue from which it takes its calls.
_CallQueue = SimpleQueue[tuple[Callable[[], Any], Future[Any]]]
_IDLE_THREADS: list[_CallQueue] = []
os.register_at_fork(after_in_child=_IDLE_THREADS.clear)


def timeout_seconds() -> float:
    """Returns how long a store may stay silent before the call is given up."""
    value = os.environ.get(_VARIABLE) or _DEFAULT_SECONDS
    try:
        if 0 < (seconds := float(value)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise ArgumentError(f"{_VARIABLE} must be a positive number of seconds, not {value!r}.")


def call_with_timeout(
    function: Callable[[], _T], seconds: float, progress: ProgressCounter | None = None
) -> _T:
    """Returns the function's result, or raises TimeoutError after `seconds` without progress.

    The function runs on a daemon thread, where it carries on after a timeout or Ctrl-C.
    """
    last_count = progress() if progress else 0
    future = _submit(function)
    while not wait([future], seconds).done:
        if not progress or (count := progress()) <= last_count:
            raise TimeoutError(
                f"no answer in {seconds:g} s (if it is only slow, raise {_VARIABLE})"
            )
        last_count = count
    return future.result()


def call_uninterrupted(function: Callable[[], None]) -> None:
    """Calls a function that limits its own waits, and delays a first Ctrl-C until it has ended."""
    # The thread is held back until the `try` block is entered. Otherwise a Ctrl-C that arrives
    # while the thread starts would leave the function running with nobody waiting for it.
    may_start = threading.Event()

    def run() -> None:
        may_start.wait()
        function()

    future = background.submit(run)
    try:
        may_start.set()
        future.result()
    finally:
        may_start.set()
        wait([future])


def _submit(function: Callable[[], _T]) -> Future[_T]:
    """Calls the function on an idle daemon thread, or on a new one if all are busy or stuck."""
    try:
        calls = _IDLE_THREADS.pop()
    except IndexError:
        calls = SimpleQueue()
        background.submit(partial(_serve, calls))
    future: Future[_T] = Future()
    calls.put((function, future))
    return future


def _serve(calls: _CallQueue) -> None:
    while True:  # The call has its own frame, so that an idle thread keeps no result alive.
        _run(calls, *calls.get())


def _run(calls: _CallQueue, function: Callable[[], Any], future: Future[Any]) -> None:
    try:
        finish = partial(future.set_result, function())
    except BaseException as error:
        finish = partial(future.set_exception, error)
    _IDLE_THREADS.append(calls)  # This comes first, so that the caller's next call finds it idle.
    finish()

"""Runs work on other threads, and hands its outcome back as a `concurrent.futures.Future`."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

_T = TypeVar("_T")

# How long a `cancellable` task may go on after its block has raised. A task that starts workers
# is often nearly done by then, and the next call can reuse those workers.
_FINISH_SECONDS = 1.0

# Set only on the thread of a `cancellable` task: `cancelled` (an Event) and `caller` (a Thread).
_TASK = threading.local()


class _Cancelled(BaseException):
    """Unwinds a cancelled task. It is no Exception, so that no `except Exception` stops it."""


def submit(
    function: Callable[[], _T], *, thread_type: type[threading.Thread] = threading.Thread
) -> Future[_T]:
    """Calls `function` on a new daemon thread, and returns a Future of its result.

    Use this for a call that may never return. ThreadPoolExecutor joins its threads at exit, so a
    stuck call there would keep the process alive. A timeout or Ctrl-C ends `Future.result`, and
    leaves the call running.

    Pass `thread_type=pyspark.InheritableThread` if the function runs a Spark job.
    """
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    thread_type(target=run, name="orca-background", daemon=True).start()
    return future


@contextmanager
def cancellable(task: Callable[[], None]) -> Iterator[Future[None]]:
    """Runs `task` on another thread during the block, and cancels it if the block ends first.

    Cancelling is cooperative: the task stops at its next `raise_if_cancelled`, and the block's
    exit waits for that.
    """
    cancelled, caller = threading.Event(), calling_thread()

    def run() -> None:
        _TASK.cancelled, _TASK.caller = cancelled, caller
        task()

    with ThreadPoolExecutor(1, "orca-cancellable") as executor:
        future = executor.submit(run)
        try:
            yield future
        except Exception:
            wait([future], _FINISH_SECONDS)
            raise
        finally:
            cancelled.set()


def calling_thread() -> threading.Thread:
    """Returns the thread that started this `cancellable` task, or else the current thread."""
    return getattr(_TASK, "caller", None) or threading.current_thread()


def raise_if_cancelled() -> None:
    """Ends this thread's `cancellable` task if it was cancelled. Call it in every polling loop."""
    if hasattr(_TASK, "cancelled") and _TASK.cancelled.is_set():
        raise _Cancelled

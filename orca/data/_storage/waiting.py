"""Bounds the wait for a store's client, some of which retry for a quarter of an hour."""

import math
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from learn.errors import ArgumentError

_T = TypeVar("_T")
_Inbox = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]
_VARIABLE = "ORCA_STORAGE_TIMEOUT"
_DEFAULT_SECONDS = 60

# Threads are used again, since py4j keeps a connection for each. ThreadPoolExecutor's would hold
# up the interpreter's exit while one is stuck.
_IDLE: list[_Inbox] = []
os.register_at_fork(after_in_child=_IDLE.clear)


def patience() -> float:
    """The seconds for which a store may be silent."""
    given = os.environ.get(_VARIABLE) or _DEFAULT_SECONDS
    try:
        if 0 < (seconds := float(given)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise ArgumentError(f"{_VARIABLE} must be a positive number of seconds, not {given!r}.")


def within(
    seconds: float | None, step: Callable[[], _T], progress: Callable[[], int] | None = None
) -> _T:
    """Returns what `step` gives, or raises TimeoutError. Neither that nor Ctrl-C ends the step.

    The wait starts again whenever the count that `progress` returns has grown in that time.
    """
    before = progress() if progress else 0
    outcome = _begin(step)
    while not wait([outcome], seconds).done:
        if progress and (now := progress()) > before:
            before = now
            continue
        raise TimeoutError(f"no answer in {seconds:g} s (if it is only slow, raise {_VARIABLE})")
    return outcome.result()


def unbroken(step: Callable[[], _T]) -> _T:
    """For a step that bounds its own waits. A first Ctrl-C takes effect once it has ended."""
    outcome = _begin(step)
    try:
        return outcome.result()
    finally:
        wait([outcome])


def _begin(step: Callable[[], _T]) -> Future[_T]:
    try:
        inbox = _IDLE.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="orca-storage", daemon=True).start()
    outcome: Future[_T] = Future()
    inbox.put((step, outcome))
    return outcome


def _serve(inbox: _Inbox) -> None:
    while True:
        _run(inbox, *inbox.get())


def _run(inbox: _Inbox, step: Callable[[], Any], outcome: Future[Any]) -> None:
    try:
        result = step()
    except BaseException as error:
        _IDLE.append(inbox)
        outcome.set_exception(error)
    else:
        _IDLE.append(inbox)
        outcome.set_result(result)

"""Work on another thread that its caller can call off, as Ctrl-C does on the main one."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

# For work that is nearly done, whose workers are then kept.
_FINISH_SECONDS = 1.0

_OWN = threading.local()


class _CalledOff(BaseException):
    pass


@contextmanager
def meanwhile(work: Callable[[], None]) -> Iterator[Future[None]]:
    """Runs `work` during the block, and calls it off if the block ends first."""
    is_off = threading.Event()
    own = {"is_off": is_off, "caller": caller()}
    with ThreadPoolExecutor(1, "orca-errand", lambda: vars(_OWN).update(own)) as thread:
        done = thread.submit(work)
        try:
            yield done
        except Exception:
            wait([done], _FINISH_SECONDS)
            raise
        finally:
            is_off.set()


def caller() -> threading.Thread:
    """Gives the thread on whose behalf this one works, which outside `meanwhile` is itself."""
    return getattr(_OWN, "caller", None) or threading.current_thread()


def check() -> None:
    """Call this in each turn of a long wait. It raises if this thread's work was called off."""
    if hasattr(_OWN, "is_off") and _OWN.is_off.is_set():
        raise _CalledOff

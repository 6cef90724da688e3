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
    with ThreadPoolExecutor(1, "orca-errand", setattr, (_OWN, "is_off", is_off)) as thread:
        done = thread.submit(work)
        try:
            yield done
        except Exception:
            wait([done], _FINISH_SECONDS)
            raise
        finally:
            is_off.set()


def check() -> None:
    """For each turn of a long wait. It does nothing on other threads."""
    if hasattr(_OWN, "is_off") and _OWN.is_off.is_set():
        raise _CalledOff

"""Waits, for a bounded time, for something that another thread or process does."""

import gc
import time


def eventually(condition, seconds=20):
    """Returns whether `condition()` became true in time.

    It collects garbage between tries, because Ray frees an object or an actor only once Python has
    dropped the last reference to it.
    """
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        gc.collect()
        time.sleep(0.1)
    return True

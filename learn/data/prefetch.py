"""Work done on another thread before it is asked for."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def begun(work: Callable[[], T]) -> Future[T]:
    thread = ThreadPoolExecutor(1, "prefetch")
    result = thread.submit(work)
    thread.shutdown(wait=False)
    return result


def prefetch(items: Iterator[T]) -> Iterator[T]:
    """Makes the next item while the caller uses this one."""
    thread = ThreadPoolExecutor(1, "prefetch")
    try:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
    finally:
        thread.shutdown(wait=False)

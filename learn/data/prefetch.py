"""Prepares data on another thread before the training loop asks for it."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetch(items: Iterator[T]) -> Iterator[T]:
    """Yields the items, computing each on another thread while the caller uses the one before.

    No item may be None.
    """
    executor = ThreadPoolExecutor(1, "prefetch")
    try:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item
    finally:
        executor.shutdown(wait=False)


def submit(function: Callable[[], T]) -> Future[T]:
    """Calls the function on a thread that ends with it."""
    executor = ThreadPoolExecutor(1, "prefetch")
    future = executor.submit(function)
    executor.shutdown(wait=False)
    return future

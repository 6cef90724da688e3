"""Lets a Spark task reach a store as the driver does.

A Python worker has neither the session's Hadoop settings nor its connectors and tokens, so the
driver sends them with the task.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from learn.errors import DataError
from orca.data._storage import DRIVERS_STORES, store_of
from orca.data._storage.location import Location
from orca.data._storage.store import Store


class TaskAccess:
    """Is made on the driver, for the stores that hold the given files."""

    def __init__(self, files: Iterable[Location]) -> None:
        by_store = {(file.scheme, file.host): file for file in files}
        self._factories: dict[tuple[str, str], Callable[[], Store]] = {}
        for key, file in by_store.items():
            try:
                self._factories[key] = store_of(file).factory_for_tasks()
            except OSError as error:
                raise DataError(
                    f"Cannot give Spark's tasks access to {file.redacted}: {error}."
                ) from None

    @contextmanager
    def activate(self, file: Location) -> Iterator[None]:
        """Within this context, `storage` reaches the file's store with the driver's settings."""
        key = file.scheme, file.host
        try:
            DRIVERS_STORES[key] = self._factories[key]()
        except OSError as error:
            raise DataError(f"An executor cannot read {file.redacted}: {error}.") from None
        try:
            yield
        finally:
            DRIVERS_STORES.pop(key, None)  # the worker goes on to other tasks

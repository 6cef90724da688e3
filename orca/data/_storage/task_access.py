"""Lets a Spark task reach a store in the same way as the driver.

A task's Python worker has none of the session's Hadoop settings, connectors or tokens, so the
driver sends them with the task.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from learn.errors import DataError
from orca.data._storage.location import Location
from orca.data._storage.routing import STORES_FROM_DRIVER, store_for
from orca.data._storage.store import Store


class TaskAccess:
    """Carries the settings of the stores that hold some files. Create it on the driver."""

    def __init__(self, files: Iterable[Location]) -> None:
        one_file_per_store = {(file.scheme, file.host): file for file in files}
        self._factories: dict[tuple[str, str], Callable[[], Store]] = {}
        for key, file in one_file_per_store.items():
            try:
                self._factories[key] = store_for(file).factory_for_tasks()
            except OSError as error:
                raise DataError(
                    f"Cannot give Spark's tasks access to {file.redacted}: {error}. Check the "
                    "address, and the driver's settings for that store."
                ) from None

    @contextmanager
    def activate(self, file: Location) -> Iterator[None]:
        """Makes `storage` use the driver's settings for this file's store, inside the block."""
        key = file.scheme, file.host
        try:
            STORES_FROM_DRIVER[key] = self._factories[key]()
        except OSError as error:
            raise DataError(
                f"An executor cannot read {file.redacted}: {error}. Check that the executors can "
                "reach that store."
            ) from None
        try:
            yield
        finally:
            STORES_FROM_DRIVER.pop(key, None)  # Spark reuses this process for other tasks.

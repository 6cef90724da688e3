"""Writes a search's files to the folders that `logs_dir` and `remote_dir` name."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pandas as pd

from learn.errors import ArgumentError
from orca.data import storage
from orca.data.storage import Location
from orca.learn._output_folder import check_folder


class OutputFolders:
    """The folder `name` under `logs_dir` and under `remote_dir`, each of which may be None."""

    def __init__(self, name: str, logs_dir: Any, remote_dir: Any) -> None:
        if not isinstance(name, str) or name in ("", ".", "..") or "/" in name:
            raise ArgumentError(f"name must be the name of one folder, not {name!r}.")
        self._name = name
        self._logs, remote = (
            None if path is None else storage.resolve(path) / name
            for path in (logs_dir, remote_dir)
        )
        self._targets = [folder for folder in (self._logs, remote) if folder is not None]

    def check_writable(self) -> None:
        for target in self._targets:
            check_folder(target)

    @contextmanager
    def tune_folder(self) -> Iterator[Location]:
        """Yields a local folder for Tune: the one under a local `logs_dir`, or a temporary one."""
        if self._logs is not None and self._logs.is_local:
            yield self._logs
            return
        with tempfile.TemporaryDirectory(prefix="orca-search-") as temporary:
            yield storage.resolve(temporary) / self._name

    def publish(
        self, tune_folder: Location, table: pd.DataFrame, save_best: Callable[[str], None] | None
    ) -> None:
        """Adds results.csv and best.ckpt to Tune's folder, and copies it to the output folders."""
        if not self._targets:
            return
        storage.write(tune_folder / "results.csv", table.to_csv(index=False).encode())
        storage.remove(tune_folder / "best.ckpt")  # An earlier search may have left one.
        if save_best is not None:
            save_best(str(tune_folder / "best.ckpt"))
        for target in self._targets:
            if target != tune_folder:
                _copy_folder(tune_folder, target)


def _copy_folder(source: Location, target: Location) -> None:
    for entry in storage.walk(source):
        if not entry.is_folder:
            storage.copy(entry.location, target / entry.location.path[len(source.path) + 1 :])

"""Finds the files that a path stands for, and what their key=value folders say."""

from __future__ import annotations

import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import unquote

import pandas as pd

from learn.errors import ArgumentError, CheckpointError, DataError
from orca.data import storage
from orca.data._storage.location import Location

_HIVES_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True, order=True)
class File:
    location: Location
    size: int
    keys: tuple[tuple[str, str], ...] = ()  # from the key=value folders above it

    def __str__(self) -> str:
        return self.location.redacted


def find(paths: Any, *, recursive: bool | None = None, pattern: str | None = None) -> list[File]:
    """The data files, by name."""
    given = list(paths) if isinstance(paths, list | tuple) else [paths]
    if not given:
        raise ArgumentError("The list of paths is empty. Give a file, a folder, or a list of them.")
    files: dict[str, File] = {}
    for location in map(storage.resolve, given):
        with as_data_error():
            if (entry := storage.entry(location)) is None:
                raise DataError(
                    f"There is no file or folder {location.redacted}. Check the path. It is never "
                    "a pattern: for some of a folder's files, pass a list or "
                    "pathGlobFilter='*.csv'."
                )
            if entry.is_folder:
                found = list(_within(location, recursive))
                found = [file for file in found if fnmatchcase(file.location.name, pattern or "*")]
            else:
                found = [File(location, entry.size)] if entry.size else []
        if not found and (entry.is_folder or len(given) == 1):
            raise DataError(
                f"{location.redacted} holds no data"
                f"{f' that matches {pattern!r}' if pattern else ''}. "
                "Empty files, and names that begin with '_' or '.', do not count. Check the path."
            )
        files.update((str(file.location), file) for file in found)
    if not files:
        raise DataError("All the files of the list are empty, so it holds no data.")
    return [files[name] for name in sorted(files)]


def _within(
    folder: Location, recursive: bool | None, keys: tuple[tuple[str, str], ...] = ()
) -> Iterator[File]:
    for entry in storage.entries(folder):
        name = entry.location.name
        key, is_key, value = name.partition("=")
        if name.startswith(".") or (name.startswith("_") and not (is_key and entry.is_folder)):
            continue
        if not entry.is_folder:
            if entry.size and not name.endswith((".crc", "._COPYING_")):
                yield File(entry.location, entry.size, keys)
        elif recursive:
            yield from _within(entry.location, recursive, keys)
        elif is_key:
            yield from _within(entry.location, recursive, (*keys, (unquote(key), unquote(value))))
        elif recursive is None and any(_within(entry.location, True)):
            raise DataError(
                f"{folder.redacted} holds the folder {name!r}. Pass recursiveFileLookup=True to "
                "read the files in it too, or recursiveFileLookup=False to leave them out."
            )


def check_is_here(file: File) -> None:
    """Checks, in a task, that a local file is the one that the driver saw."""
    if file.location.is_local and getattr(storage.entry(file.location), "size", None) != file.size:
        raise DataError(
            f"The executor on {socket.gethostname()} does not see {file} as the driver does. On a "
            "cluster, put the file on HDFS, on S3 or in a folder that every machine mounts. If it "
            "is being written, wait for that to end."
        )


def folder_columns(files: list[File]) -> pd.DataFrame:
    """A row for each file, with the values that its key=value folders give."""
    columns = pd.DataFrame([dict(file.keys) for file in files], index=range(len(files)))
    for name, values in columns.items():
        columns[name] = values = values.mask(values == _HIVES_NULL)
        if all(re.fullmatch(r"-?(0|[1-9]\d{0,14})(\.\d+)?", text) for text in values.dropna()):
            columns[name] = pd.to_numeric(values)
    return columns


@contextmanager
def as_data_error() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise DataError(str(error)) from None

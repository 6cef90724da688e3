"""Reads, writes, lists and removes files, by one rule for paths and alike on every store.

Each function takes what `resolve` takes. A store's failure is a CheckpointError.
"""

import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from learn.errors import CheckpointError, DamagedFileError
from orca.data._storage import address_for_spark, replacing, store_of
from orca.data._storage.location import Location
from orca.data._storage.store import DAMAGED, Content, Entry, Store

_CHECK = "Check the path."
_WRITABLE = "Give the path of a file in a writable folder with enough space."


def resolve(path: Any) -> Location:
    """Takes a str, a Path or a Location, and touches no store. A local one becomes absolute."""
    return Location.of(path)


def for_spark(path: Any) -> str:
    """Returns the address under which Spark itself reaches the path. It must have a connector."""
    with _using(path, "reach", _CHECK) as (_, location):
        return address_for_spark(location)


def entry(path: Any) -> Entry | None:
    """None if nothing is there. A store that cannot be asked is an error."""
    with _using(path, "look for", _CHECK) as (store, location):
        return store.entry(location)


def is_file(path: Any) -> bool:
    return (found := entry(path)) is not None and not found.is_folder


def is_folder(path: Any) -> bool:
    return (found := entry(path)) is not None and found.is_folder


def entries(folder: Any) -> list[Entry]:
    """What is directly in it, by name. A write that is under way, or was cut short, is not."""
    with _using(folder, "list", _CHECK) as (store, location):
        found = store.entry(location)
        if found is None or not found.is_folder:
            raise _error(errno.ENOTDIR if found else errno.ENOENT)
        return sorted(e for e in store.entries(location) if not replacing.is_scratch(e.location))


def walk(folder: Any) -> Iterator[Entry]:
    """All that is in it at any depth, each folder before what it holds."""
    for found in entries(folder):
        yield found
        if found.is_folder:
            yield from walk(found.location)


def read(path: Any) -> bytes:
    """Returns the file's content.

    Raises DamagedFileError if the store says that the content is corrupt. Any other failure, such
    as a timeout or a refusal, is a plain CheckpointError, and says nothing about the file.
    """
    return b"".join(stream(path))


def stream(path: Any) -> Iterator[bytes]:
    """A few megabytes at a time, so that a reader may stop after a file's head."""
    with _using(path, "read", _CHECK) as (store, file):
        yield from store.read(file)


def write(path: Any, content: bytes) -> None:
    """All or nothing: a failure leaves the old file whole. Missing folders are made."""
    write_all({path: content})


def write_all(contents: Mapping[Any, Content]) -> None:
    """Like `write`, for files on one store that belong together. They appear in the order given.

    None is replaced until all are stored, and a failure after that puts the old ones back.
    """
    located = {resolve(path): content for path, content in contents.items()}
    with _using(next(iter(located)), "write", _WRITABLE) as (store, _):
        replacing.write_all(store, located)


def append(path: Any, content: bytes) -> None:
    """For a log. A remote file is written anew, so each call costs its whole length."""
    with _using(path, "add to", _WRITABLE) as (store, file):
        if not store.append(file, content):
            old = store.read(file) if store.entry(file) else ()
            replacing.write_all(store, {file: b"".join([*old, content])})


def copy(source: Any, target: Any) -> None:
    """One file, between any two stores, as `write` would, and without holding it in memory."""
    write_all({target: stream(source)})


def make_folder(folder: Any) -> None:
    with _using(folder, "make the folder", "Give a writable place.") as (store, location):
        if (found := store.entry(location)) is None:
            store.make_folder(location)
        elif not found.is_folder:
            raise _error(errno.EEXIST)


def remove(path: Any) -> None:
    """A file, or a folder with all that is in it. It may be gone already."""
    with _using(path, "remove", "Check its permissions.") as (store, location):
        if (found := store.entry(location)) is not None:
            with suppress(FileNotFoundError):  # another process has just removed it
                (store.remove_folder if found.is_folder else store.remove_file)(location)


def remove_temporary_files(folder: Any) -> None:
    """Removes what writes that were cut short have left in a folder that nobody else writes to."""
    # On an object store, a folder is gone as soon as its last file is.
    with _using(folder, "list", _CHECK) as (store, location), suppress(FileNotFoundError):
        files = (found.location for found in store.entries(location))
        replacing.discard(store, list(filter(replacing.is_scratch, files)))


def check_writable(folder: Any) -> None:
    """Writes a file there by all the steps of a save, and removes it."""
    with _using(folder, "write in", "Give a writable folder.") as (store, location):
        if (found := store.entry(location)) is not None and not found.is_folder:
            raise _error(errno.ENOTDIR)
        probe = replacing.scratch(location, "probe")
        replacing.write_all(store, {probe: b"\n"})  # HDFS stores an empty file with no DataNode
        replacing.discard(store, [probe])


@contextmanager
def _using(path: Any, action: str, remedy: str) -> Iterator[tuple[Store, Location]]:
    location, store = resolve(path), None
    try:
        store = store_of(location)
        yield store, location
    except OSError as error:
        cause = (error.strerror or str(error) or type(error).__name__).rstrip(". ")
        if action == "read" and error.errno == DAMAGED:
            raise DamagedFileError(
                f"The store reports that {location.redacted} is damaged: {cause}. Restore it from "
                "a copy."
            ) from None
        advice = store.advice if store else "Check the address, and the store's settings."
        raise CheckpointError(
            f"Cannot {action} {location.redacted}: {cause}. {remedy} {advice}"
        ) from None


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))

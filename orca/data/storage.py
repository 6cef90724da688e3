"""Reads, writes, lists and removes files, in the same way on every kind of store.

Every function takes a path as a str, a Path or a Location, and raises a store's failure as a
CheckpointError. docs/reference/storage.md says which store serves which scheme.
"""

import errno
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from learn.errors import CheckpointError, DamagedFileError
from orca.data._storage import atomic_write, routing
from orca.data._storage.location import Location
from orca.data._storage.store import ERRNO_DAMAGED, Content, Entry, Store, os_error

_WRITE_REMEDY = "Give the path of a file in a writable folder with enough space."


def resolve(path: Any) -> Location:
    """Parses a path without contacting its store. A local path becomes absolute.

    Saved Spark ML pipelines refer to this function by name, so it must not be moved or renamed.
    """
    return Location.of(path)


def for_spark(path: Any) -> str:
    """Returns the address by which Spark itself reaches the path. Spark needs a connector."""
    with _open_store(path, "reach") as (_, location):
        return routing.address_for_spark(location)


def entry(path: Any) -> Entry | None:
    """Returns the file or folder at the path, or None. A store that cannot be reached raises."""
    with _open_store(path, "look for") as (store, location):
        return store.entry(location)


def is_file(path: Any) -> bool:
    return (existing := entry(path)) is not None and not existing.is_folder


def is_folder(path: Any) -> bool:
    return (existing := entry(path)) is not None and existing.is_folder


def entries(folder: Any) -> list[Entry]:
    """Lists a folder's direct children by name, without the temporary files of writes."""
    with _open_store(folder, "list") as (store, location):
        existing = store.entry(location)
        if existing is None or not existing.is_folder:
            raise os_error(errno.ENOTDIR if existing else errno.ENOENT)
        children = store.entries(location)
        return sorted(child for child in children if not atomic_write.is_temporary(child.location))


def walk(folder: Any) -> Iterator[Entry]:
    """Yields everything under a folder, at any depth. A subfolder comes before its content."""
    for child in entries(folder):
        yield child
        if child.is_folder:
            yield from walk(child.location)


def read(path: Any) -> bytes:
    """Returns the file's content.

    Raises DamagedFileError if the store says that the content is corrupt. Any other failure, such
    as a timeout or a refusal, is a plain CheckpointError, and says nothing about the file.
    """
    return b"".join(stream(path))


def stream(path: Any) -> Iterator[bytes]:
    """Yields the file's content a few megabytes at a time, so that the caller can stop early."""
    with _open_store(path, "read") as (store, file):
        yield from store.read(file)


def write(path: Any, content: bytes) -> None:
    """Writes a file and creates any missing folders. A failure leaves the old file intact."""
    write_all({path: content})


def write_all(contents: Mapping[Any, Content]) -> None:
    """Writes files that belong together on one store. They appear in the order given.

    No file is replaced until all are stored, and a failure after that restores the old ones.
    """
    by_location = {resolve(path): content for path, content in contents.items()}
    with _open_store(next(iter(by_location)), "write", _WRITE_REMEDY) as (store, _):
        atomic_write.write_all(store, by_location)


def append(path: Any, content: bytes) -> None:
    """Appends to a log. A remote file is rewritten, so each call transfers its whole length."""
    with _open_store(path, "add to", _WRITE_REMEDY) as (store, file):
        if not store.try_append(file, content):
            old_chunks = store.read(file) if store.entry(file) else ()
            atomic_write.write_all(store, {file: b"".join([*old_chunks, content])})


def copy(source: Any, target: Any) -> None:
    """Copies a file between any two stores, atomically and without holding it in memory."""
    write_all({target: stream(source)})


def make_folder(folder: Any) -> None:
    """Creates a folder and its parents, unless they exist."""
    with _open_store(
        folder, "make the folder", "Choose a place where you have permission to make folders."
    ) as (store, location):
        if (existing := store.entry(location)) is None:
            store.make_folder(location)
        elif not existing.is_folder:
            raise os_error(errno.EEXIST)


def remove(path: Any) -> None:
    """Deletes a file, or a folder with everything in it. A missing path is not an error."""
    with _open_store(path, "remove", "Check its permissions.") as (store, location):
        if (existing := store.entry(location)) is not None:
            with suppress(FileNotFoundError):  # Another process has just removed it.
                (store.remove_folder if existing.is_folder else store.remove_file)(location)


def remove_temporary_files(folder: Any) -> None:
    """Deletes what interrupted writes have left in a folder. Nobody else may be writing there."""
    # On an object store, a folder ceases to exist with its last file.
    with _open_store(folder, "list") as (store, location), suppress(FileNotFoundError):
        files = (child.location for child in store.entries(location))
        atomic_write.try_remove(store, list(filter(atomic_write.is_temporary, files)))


def check_writable(folder: Any) -> None:
    """Checks that saving in a folder will work, by writing a small file there and removing it."""
    with _open_store(folder, "write in", "Give a writable folder.") as (store, location):
        if (existing := store.entry(location)) is not None and not existing.is_folder:
            raise os_error(errno.ENOTDIR)
        probe = atomic_write.temporary_file(location, "probe")
        # The file is not empty, because HDFS can store an empty one even with no DataNode.
        atomic_write.write_all(store, {probe: b"\n"})
        atomic_write.try_remove(store, [probe])


@contextmanager
def _open_store(
    path: Any, action: str, remedy: str = "Check the path."
) -> Iterator[tuple[Store, Location]]:
    """Yields the path's store and location, and turns an OSError into a message for the user."""
    location, store = resolve(path), None
    try:
        store = routing.store_for(location)
        yield store, location
    except OSError as error:
        cause = (error.strerror or str(error) or type(error).__name__).rstrip(". ")
        if action == "read" and error.errno == ERRNO_DAMAGED:
            raise DamagedFileError(
                f"The store reports that {location.redacted} is damaged: {cause}. Restore it from "
                "a copy."
            ) from None
        hint = store.error_hint if store else "Check the address, and the store's settings."
        raise CheckpointError(
            f"Cannot {action} {location.redacted}: {cause}. {remedy} {hint}"
        ) from None

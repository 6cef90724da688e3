"""Defines the operations that every kind of file system provides to `orca.data.storage`."""

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from orca.data._storage.location import Location

# A file's content, either in memory or as chunks that are still being read from elsewhere.
Content = bytes | Iterable[bytes]

CHUNK_BYTES = 8 << 20
# The errno of a read whose content is corrupt. Linux's file systems use it for a wrong checksum.
ERRNO_DAMAGED = errno.EBADMSG


@dataclass(frozen=True, order=True)
class Entry:
    """Describes a file or folder that exists."""

    location: Location
    is_folder: bool
    size: int  # in bytes; meaningless for a folder


class Store(ABC):
    """A file system. Its methods raise OSError, and those of a remote one never wait for ever."""

    # Whether a file appears only when `write` has completed, so that it needs no temporary name.
    has_atomic_writes: ClassVar[bool] = False
    # Tells the user what to check. It is appended to every error message about this store.
    error_hint: str

    @abstractmethod
    def entry(self, location: Location) -> Entry | None:
        """Returns the file or folder at this location, or None if there is none."""

    @abstractmethod
    def entries(self, folder: Location) -> list[Entry]:
        """Lists the direct children of a folder, in any order."""

    @abstractmethod
    def read(self, file: Location) -> Iterator[bytes]:
        """Yields the file's content in chunks of at most CHUNK_BYTES."""

    @abstractmethod
    def write(self, file: Location, content: Content) -> None:
        """Writes the file from start to end without seeking, and creates any missing folders."""

    @abstractmethod
    def move(self, file: Location, target: Location) -> None:
        """Renames a file within its folder, replacing the target. A failure leaves that intact."""

    @abstractmethod
    def make_folder(self, folder: Location) -> None:
        """Creates the folder and its parents, unless they exist."""

    @abstractmethod
    def remove_file(self, file: Location) -> None:
        """Deletes one file."""

    @abstractmethod
    def remove_folder(self, folder: Location) -> None:
        """Deletes a folder and everything in it."""

    def factory_for_tasks(self) -> Callable[[], "Store"]:
        """Returns a picklable function that opens this store in a Spark task, with its settings."""
        return type(self)

    def resolve_links(self, location: Location) -> Location:
        """Returns the location with any symbolic links followed."""
        return location

    def copy_permissions(self, source: Location, target: Location) -> None:  # noqa: B027
        """Gives `target` the permissions of `source`, if the store has permissions."""

    def try_append(self, file: Location, content: bytes) -> bool:
        """Appends to the file in place, or returns False if the store cannot do that."""
        return False


def chunks(content: Content) -> Iterable[bytes]:
    """Returns the content as chunks, splitting it if it is in memory."""
    if not isinstance(content, bytes):
        return content
    return (content[start : start + CHUNK_BYTES] for start in range(0, len(content), CHUNK_BYTES))


def os_error(number: int) -> OSError:
    """Returns the error with this errno and the operating system's wording for it."""
    return OSError(number, os.strerror(number))

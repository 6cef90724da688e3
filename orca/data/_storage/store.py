"""The few steps that a store must offer. Each fails with an OSError, in a bounded time."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from orca.data._storage.location import Location

# In memory, or in pieces as they are read from elsewhere.
Content = bytes | Iterable[bytes]

PIECE_BYTES = 8 << 20
# The errno of a read whose content is corrupt. Linux's file systems use it for a wrong checksum.
DAMAGED = errno.EBADMSG


@dataclass(frozen=True, order=True)
class Entry:
    location: Location
    is_folder: bool
    size: int  # of a file


class Store(ABC):
    # Whether `write` shows nothing until it has written all, and so needs no other name.
    writes_whole: ClassVar[bool] = False
    # What to check when it fails.
    advice: str

    @abstractmethod
    def entry(self, location: Location) -> Entry | None: ...

    @abstractmethod
    def entries(self, folder: Location) -> list[Entry]: ...

    @abstractmethod
    def read(self, file: Location) -> Iterator[bytes]: ...

    @abstractmethod
    def write(self, file: Location, content: Content) -> None:
        """From start to end with no seek, making any missing folders."""

    @abstractmethod
    def move(self, file: Location, target: Location) -> None:
        """Within one folder, over any file that is there. A failure leaves that one whole."""

    @abstractmethod
    def make_folder(self, folder: Location) -> None:
        """With its parents. It may be there already."""

    @abstractmethod
    def remove_file(self, file: Location) -> None: ...

    @abstractmethod
    def remove_folder(self, folder: Location) -> None:
        """With all that is in it."""

    def factory_for_tasks(self) -> Callable[[], "Store"]:
        """Returns a picklable function that opens this store in a Spark task, with its settings."""
        return type(self)

    def followed(self, location: Location) -> Location:
        """Where it leads, if it is a link."""
        return location

    def copy_permissions(self, old: Location, new: Location) -> None:  # noqa: B027
        """Where files have any."""

    def append(self, file: Location, content: bytes) -> bool:
        """Adds in place, or says that it cannot."""
        return False


def pieces(content: Content) -> Iterable[bytes]:
    if not isinstance(content, bytes):
        return content
    return (content[at : at + PIECE_BYTES] for at in range(0, len(content), PIECE_BYTES))

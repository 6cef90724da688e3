"""Reads and writes this machine's disk, including anything that is mounted on it.

It calls `os` directly. pyarrow's LocalFileSystem has no fsync, which the atomic write needs, and
fails to list a folder in which any name is not valid UTF-8.
"""

import os
import shutil
import socket
import stat
from collections.abc import Iterator
from contextlib import suppress

from orca.data._storage.location import Location
from orca.data._storage.store import CHUNK_BYTES, Content, Entry, Store, chunks


class LocalStore(Store):
    def __init__(self) -> None:
        self.error_hint = (
            f"A path with no scheme is on this machine, {socket.gethostname()}, whatever Spark's "
            "default file system is."
        )

    def entry(self, location: Location) -> Entry | None:
        try:
            status = os.stat(location.path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Entry(location, stat.S_ISDIR(status.st_mode), status.st_size)

    def entries(self, folder: Location) -> list[Entry]:
        return list(filter(None, (self.entry(folder / name) for name in os.listdir(folder.path))))

    def read(self, file: Location) -> Iterator[bytes]:
        with open(file.path, "rb") as stream:
            while chunk := stream.read(CHUNK_BYTES):
                yield chunk

    def write(self, file: Location, content: Content) -> None:
        self.make_folder(file.parent)
        with open(file.path, "wb") as stream:
            stream.writelines(chunks(content))
            stream.flush()
            os.fsync(stream.fileno())

    def move(self, file: Location, target: Location) -> None:
        os.replace(file.path, target.path)

    def make_folder(self, folder: Location) -> None:
        os.makedirs(folder.path, exist_ok=True)

    def remove_file(self, file: Location) -> None:
        os.unlink(file.path)

    def remove_folder(self, folder: Location) -> None:
        (os.unlink if os.path.islink(folder.path) else shutil.rmtree)(folder.path)

    def resolve_links(self, location: Location) -> Location:
        return Location.of(os.path.realpath(location.path))

    def copy_permissions(self, source: Location, target: Location) -> None:
        with suppress(OSError):  # A mounted bucket has no permissions.
            shutil.copymode(source.path, target.path)

    def try_append(self, file: Location, content: bytes) -> bool:
        self.make_folder(file.parent)
        with open(file.path, "ab") as stream:
            stream.write(content)
        return True

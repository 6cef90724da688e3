"""Any other scheme, through fsspec, and only by its calls that take no name for a glob."""

import errno
import json
import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from learn.errors import ArgumentError
from orca.data._storage.location import Location
from orca.data._storage.store import PIECE_BYTES, Content, Entry, Store, pieces
from orca.data._storage.waiting import patience, within

_T = TypeVar("_T")
# adlfs takes each of these from the environment unless it is given.
_AZURE_OPTIONS = (
    *("account_name", "account_key", "connection_string", "sas_token"),
    *("client_id", "client_secret", "tenant_id"),
)


class FsspecStore(Store):
    advice = "Check the address, and the credentials that fsspec is configured with."

    def __init__(self, location: Location, options: dict[str, Any] | None = None) -> None:
        import fsspec  # only now, since it looks through every installed package for plugins

        if "::" in str(location):
            raise ArgumentError(
                f"fsspec reads the '::' in {location.redacted} as a chain. Rename it."
            )
        try:
            fsspec.get_filesystem_class(location.scheme)
        except (ValueError, ImportError) as error:
            raise ArgumentError(
                f"Neither a running Spark nor fsspec has a store for {location.redacted}: {error}. "
                "Check the scheme, and install its package or give Spark its connector."
            ) from None
        self._files = _ask(partial(fsspec.url_to_fs, str(location), **(options or {})))[0]
        self._location = location
        self._has_own_move = type(self._files).mv is not fsspec.AbstractFileSystem.mv

    def entry(self, location: Location) -> Entry | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return _entry(location, _ask(partial(self._files.info, self._name(location))))
        # On an object store, a folder is no object. It is there while any name begins with it.
        with suppress(FileNotFoundError, NotADirectoryError):
            if self._listing(location):
                return Entry(location, is_folder=True, size=0)
        return None

    def entries(self, folder: Location) -> list[Entry]:
        own = self._name(folder)
        named = ((info["name"].rstrip("/"), info) for info in self._listing(folder))
        # An object store lists a folder's marker in the folder.
        return [_entry(folder / posixpath.basename(n), info) for n, info in named if n != own]

    def read(self, file: Location) -> Iterator[bytes]:
        is_empty = True
        with _ask(partial(self._files.open, self._name(file), "rb")) as stream:
            while piece := _ask(partial(stream.read, PIECE_BYTES)):
                is_empty = False
                yield piece
        # gcsfs opens a folder as an empty file.
        if is_empty and (found := self.entry(file)) and found.is_folder:
            raise IsADirectoryError("it is a folder")

    def write(self, file: Location, content: Content) -> None:
        if self.entry(file.parent) is None:
            _ask(partial(self._files.makedirs, self._name(file.parent), exist_ok=True))
        stream = _ask(partial(self._files.open, self._name(file), "wb"))
        try:
            for piece in pieces(content):
                _ask(partial(stream.write, piece))
        finally:
            _ask(stream.close)

    def move(self, file: Location, target: Location) -> None:
        names = self._name(file), self._name(target)
        if hasattr(self._files, "mv_file"):
            _ask(partial(self._files.mv_file, *names))
        elif self._has_own_move:
            _ask(partial(self._files.mv, *names))
        else:
            _ask(partial(self._files.cp_file, *names))
            self.remove_file(file)

    def make_folder(self, folder: Location) -> None:
        _ask(partial(self._files.makedirs, self._name(folder), exist_ok=True))
        if self.entry(folder) is None:  # an object store has made nothing
            _ask(partial(self._files.pipe_file, self._marker(folder), b""))

    def remove_file(self, file: Location) -> None:
        _ask(partial(self._files.rm_file, self._name(file)))

    def remove_folder(self, folder: Location) -> None:
        for entry in self.entries(folder):
            (self.remove_folder if entry.is_folder else self.remove_file)(entry.location)
        with suppress(FileNotFoundError):  # in an object store it went with its last file
            _ask(partial(self._files.rmdir, self._name(folder)))
            if self.entry(folder) is not None:
                _ask(partial(self._files.rm_file, self._marker(folder)))

    def factory_for_tasks(self) -> Callable[[], Store]:
        options = self._files.storage_options  # these include fsspec's configuration
        if self._location.scheme in ("abfs", "abfss", "az"):
            found = {name: os.getenv(f"AZURE_STORAGE_{name.upper()}") for name in _AZURE_OPTIONS}
            options = {name: value for name, value in found.items() if value} | options
        if self._location.scheme in ("gs", "gcs"):
            options = _with_google_key(options)
        return partial(FsspecStore, self._location, options)

    def _listing(self, folder: Location) -> list[dict[str, Any]]:
        return _ask(partial(self._files.ls, self._name(folder), detail=True))

    def _marker(self, folder: Location) -> str:
        """Returns the name of the empty object that stands for a folder on an object store."""
        return f"{self._name(folder)}/"

    def _name(self, location: Location) -> str:
        name = self._files._strip_protocol(str(location))  # documented, despite the underscore
        self._files.invalidate_cache()  # others write here too
        return name


def _with_google_key(options: dict[str, Any]) -> dict[str, Any]:
    """Adds the content of the key file that gcsfs finds through the driver's environment."""
    path = os.getenv("GOOGLE_APPLICATION_CREDENTIALS")
    if not path or options.get("token") not in (None, "google_default"):
        return options
    try:
        key = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise OSError(f"GOOGLE_APPLICATION_CREDENTIALS names no valid key file: {error}") from None
    # gcsfs accepts only these two kinds as a dict.
    is_accepted = key.get("type") in ("service_account", "authorized_user")
    return {**options, "token": key} if is_accepted else options


def _ask(step: Callable[[], _T]) -> _T:
    try:
        return within(patience(), step)
    except FileNotFoundError:  # which often says no more than the name
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT)) from None
    except (OSError, ArgumentError):
        raise
    except NotImplementedError:
        raise OSError("this store is read-only, or can neither rename nor copy a file") from None
    except Exception as error:  # each client has errors of its own
        raise OSError(f"{type(error).__name__}: {error}") from error


def _entry(location: Location, info: dict[str, Any]) -> Entry:
    return Entry(location, info["type"] == "directory", info.get("size") or 0)

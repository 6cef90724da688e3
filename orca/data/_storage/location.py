"""Parses paths. The scheme selects the store, and everything after the host is literal text."""

from __future__ import annotations

import os
import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

from learn.errors import ArgumentError

# urlsplit is no use here, since it cuts a name at "?" or "#". Hadoop also writes "hdfs:/a".
_ADDRESS = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*):(?://([^/]*)|(?=/))(.*)", re.DOTALL)


@dataclass(frozen=True, order=True)
class Location:
    """The address of a file or folder on any store.

    It is deliberately not an os.PathLike, so that a remote one cannot be opened as a local file.
    """

    scheme: str  # empty for this machine's disk
    host: str  # a bucket, or a host with any user and port
    path: str  # absolute

    @staticmethod
    def of(value: Any) -> Location:
        """Parses a str or a Path. A Location is returned as it is."""
        if isinstance(value, Location):
            return value
        text = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(text, str) or not text or "\0" in text:
            raise ArgumentError(f"A path must be a non-empty str or a Path, not {value!r}.")
        if (address := _ADDRESS.fullmatch(text)) is None:
            if "://" in text:
                raise ArgumentError(
                    f"{text!r} is neither a local path nor a single address of the form "
                    "scheme://host/path. Check what comes before '://'."
                )
            return _local(os.path.expanduser(text))
        scheme, host, path = address[1].lower(), address[2] or "", address[3] or "/"
        if scheme == "file":
            if host not in ("", "localhost"):
                raise ArgumentError(
                    f"{text} names the host {host!r}. For a file on this machine, write file:// "
                    "and then its absolute path, which makes three slashes."
                )
            return _local(path)
        if isinstance(value, PurePath):
            raise ArgumentError(
                f"Path() has dropped a slash from {text}. Pass an address such as s3://bucket/key "
                "as a str, not as a Path."
            )
        return Location(scheme, host, posixpath.normpath(f"/{path.lstrip('/')}"))

    def __str__(self) -> str:
        return self.path if self.is_local else f"{self.scheme}://{self.host}{self.path}"

    def __truediv__(self, name: str) -> Location:
        return replace(self, path=posixpath.join(self.path, name))

    @property
    def is_local(self) -> bool:
        return not self.scheme

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.path)[1]

    @property
    def parent(self) -> Location:
        return replace(self, path=posixpath.dirname(self.path))

    @property
    def redacted(self) -> str:
        """The address for use in messages, without any password or a web address's query."""
        text = str(self)
        # A colon in the host starts a port or a password. The password may contain a slash.
        if re.search(r":(?!\d+$)", self.host):
            text = re.sub(r"(://[^:/]*):.*@", r"\1:***@", text, count=1)
        if self.scheme in ("http", "https"):
            text = re.sub(r"://[^:/]*@", "://***@", text.partition("?")[0], count=1)
        return text


def _local(path: str) -> Location:
    return Location("", "", os.fspath(Path(path).absolute()))

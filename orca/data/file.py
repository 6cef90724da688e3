"""Reads and copies files on any store.

A path is a local one, or an address such as `hdfs://host/path` or `s3://bucket/key`. These
functions run in the process that calls them. So inside a creator, a local path refers to that
worker's machine.
"""

import io
import os
from typing import Any

import numpy as np

from learn.errors import ArgumentError, CheckpointError, DataError
from orca.data import storage
from ray_context.tracebacks import short_tracebacks

__all__ = [
    "exists",
    "get_remote_dir_to_local",
    "get_remote_file_to_local",
    "listdir",
    "load_numpy",
    "makedirs",
    "open_text",
    "put_local_file_to_remote",
]

_Path = str | os.PathLike[str]


@short_tracebacks
def exists(path: _Path) -> bool:
    """Returns whether a file or folder exists. A store that cannot be reached raises an error."""
    return storage.entry(path) is not None


@short_tracebacks
def listdir(path: _Path) -> list[str]:
    """Returns the full paths of the files and folders directly inside a folder, sorted."""
    return [str(entry.location) for entry in storage.entries(path)]


@short_tracebacks
def makedirs(path: _Path) -> None:
    """Creates a folder and its parents, unless they exist."""
    storage.make_folder(path)


@short_tracebacks
def open_text(path: _Path) -> list[str]:
    """Returns the lines of a UTF-8 file, without their line ends."""
    try:
        text = storage.read(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(
            f"{storage.resolve(path).redacted} is not UTF-8 text: {error}. Copy it with "
            "get_remote_file_to_local, and open it with its own encoding."
        ) from None
    return [line.removesuffix("\n") for line in io.StringIO(text, newline=None)]


@short_tracebacks
def load_numpy(path: _Path) -> Any:
    """Loads a `.npy` or `.npz` file as `numpy.load` does. Pickled objects are refused."""
    content = io.BytesIO(storage.read(path))
    try:
        return np.load(content, allow_pickle=False)
    except Exception as error:  # NumPy, zipfile and the header's parser raise different types.
        raise DataError(
            f"{storage.resolve(path).redacted} is damaged, is not a NumPy file, or holds pickled "
            "objects. If you trust it, copy it with get_remote_file_to_local and use numpy.load. "
            f"NumPy says: {error}"
        ) from None


@short_tracebacks
def put_local_file_to_remote(local_path: _Path, remote_path: _Path) -> None:
    """Uploads a file, or the content of a folder, and replaces files of the same name.

    If `remote_path` is a folder or ends in a slash, a file is put inside it.
    """
    _copy(_resolve_local("local_path", local_path), storage.resolve(remote_path), remote_path)


@short_tracebacks
def get_remote_file_to_local(remote_path: _Path, local_path: _Path) -> None:
    """Downloads a file, or the content of a folder, and replaces files of the same name.

    If `local_path` is a folder or ends in a slash, a file is put inside it.
    """
    _copy(storage.resolve(remote_path), _resolve_local("local_path", local_path), local_path)


@short_tracebacks
def get_remote_dir_to_local(remote_dir: _Path, local_dir: _Path) -> None:
    """Downloads the content of `remote_dir`, at any depth, into `local_dir`."""
    _copy_folder(storage.resolve(remote_dir), _resolve_local("local_dir", local_dir))


def _resolve_local(argument: str, path: _Path) -> storage.Location:
    if not (location := storage.resolve(path)).is_local:
        raise ArgumentError(
            f"{argument} must be on this machine, but it is {location.redacted}. Check the order "
            "of the arguments."
        )
    return location


def _copy(source: storage.Location, target: storage.Location, target_argument: _Path) -> None:
    if (entry := storage.entry(source)) is None:
        raise CheckpointError(f"Cannot copy {source.redacted}: nothing is there. Check the path.")
    if entry.is_folder:
        _copy_folder(source, target)
    else:
        is_folder = str(target_argument).endswith("/") or storage.is_folder(target)
        storage.copy(source, target / source.name if is_folder else target)


def _copy_folder(source: storage.Location, target: storage.Location) -> None:
    """Copies file by file, so that several workers on a machine can fill one folder at once."""
    entries = list(storage.walk(source))  # List first, since the target may be inside the source.
    storage.make_folder(target)
    for entry in entries:
        destination = target / entry.location.path.removeprefix(source.path).lstrip("/")
        if entry.is_folder:
            storage.make_folder(destination)
        else:
            storage.copy(entry.location, destination)

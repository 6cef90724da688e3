"""Orca's helpers for files on any store. docs/storage.md has the rule for paths.

They act in the process that calls them: in a creator, a local path is on that worker's machine.
"""

import io
import os
from typing import Any

import numpy as np

from learn.errors import ArgumentError, CheckpointError, DataError
from orca.data import storage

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


def exists(path: _Path) -> bool:
    """Whether a file or a folder is there. A store that cannot be asked is an error."""
    return storage.entry(path) is not None


def listdir(path: _Path) -> list[str]:
    """The whole path of each file and folder that is directly in it, sorted."""
    return [str(entry.location) for entry in storage.entries(path)]


def makedirs(path: _Path) -> None:
    """Makes the folder and its parents, unless they are there."""
    storage.make_folder(path)


def open_text(path: _Path) -> list[str]:
    """The lines of a UTF-8 file, without their line ends."""
    try:
        text = storage.read(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(
            f"{storage.resolve(path).redacted} is not UTF-8 text: {error}. Copy it with "
            "get_remote_file_to_local, and open it with its own encoding."
        ) from None
    return [line.removesuffix("\n") for line in io.StringIO(text, newline=None)]


def load_numpy(path: _Path) -> Any:
    """What `numpy.load` gives for a `.npy` or `.npz` file. Nothing is unpickled."""
    content = io.BytesIO(storage.read(path))
    try:
        return np.load(content, allow_pickle=False)
    except Exception as error:  # NumPy, zipfile and the header's parser each have their own
        raise DataError(
            f"{storage.resolve(path).redacted} is damaged, is not NumPy's, or holds pickled "
            "objects. If you trust it, copy it with get_remote_file_to_local and use numpy.load. "
            f"NumPy says: {error}"
        ) from None


def put_local_file_to_remote(local_path: _Path, remote_path: _Path) -> None:
    """Copies a file, or what a folder holds, over what is there. A file goes into a folder."""
    _copy(_local("local_path", local_path), storage.resolve(remote_path), remote_path)


def get_remote_file_to_local(remote_path: _Path, local_path: _Path) -> None:
    """Copies a file, or what a folder holds, over what is there. A file goes into a folder."""
    _copy(storage.resolve(remote_path), _local("local_path", local_path), local_path)


def get_remote_dir_to_local(remote_dir: _Path, local_dir: _Path) -> None:
    """Copies what `remote_dir` holds, at any depth, into `local_dir`."""
    _copy_folder(storage.resolve(remote_dir), _local("local_dir", local_dir))


def _local(argument: str, path: _Path) -> storage.Location:
    if not (location := storage.resolve(path)).is_local:
        raise ArgumentError(
            f"{argument} must be on this machine, and is {location.redacted}. Check the order of "
            "the arguments."
        )
    return location


def _copy(source: storage.Location, target: storage.Location, as_given: _Path) -> None:
    if (found := storage.entry(source)) is None:
        raise CheckpointError(f"Cannot copy {source.redacted}: nothing is there. Check the path.")
    if found.is_folder:
        _copy_folder(source, target)
    else:
        is_folder = str(as_given).endswith("/") or storage.is_folder(target)
        storage.copy(source, target / source.name if is_folder else target)


def _copy_folder(source: storage.Location, target: storage.Location) -> None:
    """Each file by itself, so that the workers of one machine can fill one folder at once."""
    found = list(storage.walk(source))  # first, since the target may lie in the source
    storage.make_folder(target)
    for entry in found:
        place = target / entry.location.path.removeprefix(source.path).lstrip("/")
        if entry.is_folder:
            storage.make_folder(place)
        else:
            storage.copy(entry.location, place)

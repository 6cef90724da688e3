"""A loop's checkpoint as users hold it, on the driver and in the workers."""

from __future__ import annotations

import os
import posixpath
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from learn.errors import ArgumentError, CheckpointError
from learn.own_loop import contents_file
from learn.own_loop.contents import Contents, Value
from orca.data import storage
from orca.learn import _arguments as arguments


class Checkpoint(Mapping[str, Any]):
    """A copy, in memory, of a dict of values or of a folder. It reads like the dict.

    Each lookup gives a new copy of the value, with torch's tensors on the CPU.
    """

    # A Mapping's own would compare tensors.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, contents: Contents) -> None:
        if not isinstance(contents, Contents):
            raise ArgumentError("Use Checkpoint.from_dict, from_directory or load to make one.")
        self._contents = contents

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Checkpoint:
        """Copies the values now, so that later steps do not change them. Keys must be text."""
        if not isinstance(values, Mapping) or not all(isinstance(key, str) for key in values):
            found = f"the keys {list(values)[:5]}" if isinstance(values, Mapping) else type(values)
            raise ArgumentError(f"A checkpoint's dict must have text for keys. Got {found}.")
        return cls(Contents(values={key: Value.of(key, value) for key, value in values.items()}))

    @classmethod
    def from_directory(cls, path: str | os.PathLike[str]) -> Checkpoint:
        """All the files in a folder on any store, or the one file that `path` is."""
        top = storage.resolve(path)
        if storage.is_file(top):
            return cls(Contents(files={top.name: storage.read(top)}))
        found = [entry.location for entry in storage.walk(top) if not entry.is_folder]
        if not found:
            raise CheckpointError(f"{top.redacted} has no files. Write the checkpoint there first.")
        files = {posixpath.relpath(file.path, top.path): storage.read(file) for file in found}
        return cls(Contents(files=files))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, trusted: bool = False) -> Checkpoint:
        """Reads what `save` wrote. A file with pickled objects needs `trusted=True`."""
        trusted = arguments.trust(trusted)
        shown = storage.resolve(path).redacted
        return cls(contents_file.unpack(storage.read(path), shown, trusted=trusted))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, on any store, all or nothing."""
        storage.write(path, contents_file.pack(self._contents))

    def to_dict(self) -> dict[str, Any]:
        """A new copy of every value. A folder's checkpoint has none, and raises."""
        if self._contents.files:
            raise CheckpointError("This checkpoint is a folder. Use as_directory().")
        return dict(self)

    def to_directory(self, path: str | os.PathLike[str]) -> None:
        """Writes the folder's files under `path`, on any store."""
        if not self._contents.files:
            raise CheckpointError("This checkpoint is a dict. Use to_dict(), or save(path).")
        top = storage.resolve(path)
        for name, content in self._contents.files.items():
            storage.write(top / name, content)

    @contextmanager
    def as_directory(self) -> Iterator[Path]:
        """The folder, as a temporary one on this machine."""
        with tempfile.TemporaryDirectory(prefix="orca-checkpoint-") as folder:
            self.to_directory(folder)
            yield Path(folder)

    def __getitem__(self, key: str) -> Any:
        return self._contents.values[key].open(key)

    def __contains__(self, key: object) -> bool:
        return key in self._contents.values

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents.values)

    def __len__(self) -> int:
        return len(self._contents.values)

    def __bool__(self) -> bool:
        return True  # also for a folder, which has no keys

    def __repr__(self) -> str:
        files = list(self._contents.files)
        return f"Checkpoint(files={files})" if files else f"Checkpoint(keys={list(self)})"


def contents_of(argument: str, given: Any, *, file_is_saved: bool) -> Contents:
    """`file_is_saved`: whether a file is one that `save` wrote, or a folder's only file."""
    if isinstance(given, Checkpoint):
        return given._contents
    if isinstance(given, Mapping):
        return Checkpoint.from_dict(given)._contents
    if not isinstance(given, str | os.PathLike):
        raise ArgumentError(
            f"{argument}= takes a dict, a path or a Checkpoint, not {type(given)}. For a model, "
            "give a dict with its state_dict() or get_weights()."
        )
    if file_is_saved and not storage.is_folder(given):
        return Checkpoint.load(given)._contents
    return Checkpoint.from_directory(given)._contents

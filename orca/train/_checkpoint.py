"""The checkpoint of a user's loop, as users handle it on the driver and in the workers."""

from __future__ import annotations

import os
import posixpath
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from learn.errors import ArgumentError, CheckpointError
from learn.own_loop.checkpoint import CheckpointData, EncodedValue, pack, unpack
from learn.own_loop.position import SavedPosition
from orca.data import storage
from orca.learn import _arguments as arguments
from ray_context.tracebacks import short_tracebacks


@short_tracebacks
class Checkpoint(Mapping[str, Any]):
    """An in-memory copy of a dict of values, or of a folder.

    Read the values of a dict as `checkpoint["key"]`. Each lookup returns a new copy, with torch's
    tensors on the CPU. Read a folder with `as_directory` or `to_directory`. To make a checkpoint,
    use `from_dict`, `from_directory` or `load`.
    """

    # Checkpoints compare by identity, because Mapping's __eq__ would compare tensors.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, data: CheckpointData) -> None:
        if not isinstance(data, CheckpointData):
            raise ArgumentError(
                "A Checkpoint cannot be made by calling the class. Use Checkpoint.from_dict, "
                "from_directory or load to make one."
            )
        self._data = data

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Checkpoint:
        """Makes a checkpoint from a copy of the values, so that later steps do not change it.

        Args:
            values: Tensors, arrays or anything else that can be pickled. The keys must be text.
        """
        return cls(_copy_dict(values))

    @classmethod
    def from_directory(cls, path: str | os.PathLike[str]) -> Checkpoint:
        """Copies all the files in a folder on any store, or the one file that `path` names."""
        return cls(_copy_files(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, trusted: bool = False) -> Checkpoint:
        """Reads a file that `save` or `run(checkpoint_path=...)` wrote.

        Args:
            path: The file, on any store.
            trusted: Allows values other than tensors, arrays and plain Python values. Loading those
                runs code from the file.
        """
        return cls(_load(path, trusted))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the checkpoint to the file `path`, on any store. A failure keeps the old file."""
        storage.write(path, pack(self._data))

    def to_dict(self) -> dict[str, Any]:
        """Returns a new copy of every value. It raises for the checkpoint of a folder."""
        if self._data.files:
            raise CheckpointError(
                "This checkpoint is a folder, so it has no dict of values. Use as_directory() to "
                "read its files."
            )
        return dict(self)

    def to_directory(self, path: str | os.PathLike[str]) -> None:
        """Writes the folder's files under `path`, on any store."""
        if not self._data.files:
            raise CheckpointError(
                "This checkpoint is a dict, so it has no files. Use to_dict() to read it, or "
                "save(path) to store it."
            )
        top = storage.resolve(path)
        for name, content in self._data.files.items():
            storage.write(top / name, content)

    @contextmanager
    def as_directory(self) -> Iterator[Path]:
        """Writes the files to a temporary folder on this machine, for the length of the block."""
        with tempfile.TemporaryDirectory(prefix="orca-checkpoint-") as folder:
            self.to_directory(folder)
            yield Path(folder)

    def __getitem__(self, key: str) -> Any:
        return self._data.values[key].decode(key)

    def __contains__(self, key: object) -> bool:
        return key in self._data.values

    def __iter__(self) -> Iterator[str]:
        return iter(self._data.values)

    def __len__(self) -> int:
        return len(self._data.values)

    def __bool__(self) -> bool:
        return True  # A folder's checkpoint has no keys, and would otherwise be false.

    # A stored creator may refer to a checkpoint, so its pickle must not name a private class.

    def __getstate__(self) -> dict[str, Any]:
        return asdict(self._data)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if old := state.get("_contents"):  # An earlier release pickled this attribute.
            self._data = CheckpointData(values=old.values, files=old.files)
            return
        values = {key: EncodedValue(**value) for key, value in state["values"].items()}
        positions = {name: SavedPosition(**each) for name, each in state["positions"].items()}
        fields: dict[str, Any] = {**state, "values": values, "positions": positions}
        self._data = CheckpointData(**fields)

    def __repr__(self) -> str:
        files = list(self._data.files)
        return f"Checkpoint(files={files})" if files else f"Checkpoint(keys={list(self)})"


def checkpoint_data(argument: str, given: Any, *, file_is_checkpoint: bool) -> CheckpointData:
    """Converts the value of an argument that takes a Checkpoint, a dict or a path.

    A path to one file is loaded as a saved checkpoint if `file_is_checkpoint`. Otherwise the file
    is copied like a folder that holds only it.
    """
    if isinstance(given, Checkpoint):
        return given._data
    if isinstance(given, Mapping):
        return _copy_dict(given)
    if not isinstance(given, str | os.PathLike):
        raise ArgumentError(
            f"{argument}= takes a dict, a path or a Checkpoint, not {type(given)}. For a model, "
            "give a dict with its state_dict() or get_weights()."
        )
    if file_is_checkpoint and not storage.is_folder(given):
        return _load(given, trusted=False)
    return _copy_files(given)


def _copy_dict(values: Mapping[str, Any]) -> CheckpointData:
    if not isinstance(values, Mapping) or not all(isinstance(key, str) for key in values):
        found = f"the keys {list(values)[:5]}" if isinstance(values, Mapping) else type(values)
        raise ArgumentError(
            f"A checkpoint's dict must have text for keys, but it was given {found}. Pass a dict "
            "such as {'model': model.state_dict()}."
        )
    return CheckpointData(values={key: EncodedValue.of(key, x) for key, x in values.items()})


def _copy_files(path: str | os.PathLike[str]) -> CheckpointData:
    top = storage.resolve(path)
    if storage.is_file(top):
        return CheckpointData(files={top.name: storage.read(top)})
    found = [entry.location for entry in storage.walk(top) if not entry.is_folder]
    if not found:
        raise CheckpointError(f"{top.redacted} has no files. Write the checkpoint there first.")
    files = {posixpath.relpath(file.path, top.path): storage.read(file) for file in found}
    return CheckpointData(files=files)


def _load(path: str | os.PathLike[str], trusted: bool) -> CheckpointData:
    trusted = arguments.trust(trusted)
    return unpack(storage.read(path), storage.resolve(path).redacted, trusted=trusted)

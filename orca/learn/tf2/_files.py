"""Reads and writes the files of a Keras model on any store.

A model is one file, a folder, or the files that begin with a TensorFlow checkpoint's prefix.
"""

import json
import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import tensorflow as tf

from learn.errors import ArgumentError, CheckpointError
from learn.tf2.saving.keras_files import HDF5_SUFFIXES, Files
from orca.data import storage
from orca.data.storage import Location
from orca.learn._output_folder import LAST_CHECKPOINT

_INDEX_NAME = "checkpoint"  # the file in which TensorFlow names a folder's newest checkpoint
_SUFFIXES = {"keras": ".keras", "keras_v3": ".keras", "h5": ".h5", "hdf5": ".h5", "tf": ""}


def model_suffix(path: Location, save_format: str | None) -> str:
    """Returns the format to save in: ".keras", ".h5", or "" for a folder."""
    if save_format is None:
        if path.suffix in HDF5_SUFFIXES:
            return ".h5"
        return ".keras" if path.suffix == ".keras" else ""
    if save_format not in _SUFFIXES:
        raise ArgumentError(f"save_format must be one of {list(_SUFFIXES)}, not {save_format!r}.")
    return _SUFFIXES[save_format]


def read(path: Location, *, weights: bool = False) -> Files:
    """Returns the files of the model at this path.

    With `weights`, a TensorFlow checkpoint is preferred to a folder of the same name, as in Keras.
    """
    entry = storage.entry(path)
    if weights and entry and entry.is_folder and storage.is_file(_with_ending(path, ".index")):
        entry = None
    if entry is not None and entry.is_folder:
        if not any(storage.is_file(path / name) for name in ("saved_model.pb", "config.json")):
            raise CheckpointError(
                f"{path.redacted} is a folder that holds no saved model. Check the path."
            )
        locations = [entry.location for entry in storage.walk(path) if not entry.is_folder]
    elif entry is None and storage.is_file(_with_ending(path, ".index")):
        pattern = re.compile(rf"{re.escape(path.name)}\.(index|data-\d+-of-\d+|orca\.ckpt)")
        siblings = (entry.location for entry in storage.entries(path.parent))
        locations = [file for file in siblings if pattern.fullmatch(file.name)]
    else:
        locations = [path]
    return {file.path.removeprefix(path.path): storage.read(file) for file in locations}


def write(path: Location, files: Files, *, overwrite: bool, as_latest: bool = False) -> None:
    """Writes all the files or none. `as_latest` also marks them as the folder's newest."""
    contents = {_with_ending(path, ending): content for ending, content in files.items()}
    if not overwrite and any(map(storage.entry, contents)):
        raise CheckpointError(
            f"{path.redacted} exists, and overwrite is False. Give another path, or pass "
            "overwrite=True."
        )
    if as_latest:
        contents[path.parent / _INDEX_NAME] = (
            f"model_checkpoint_path: {json.dumps(path.name, ensure_ascii=False)}\n".encode()
        )
    storage.write_all(contents)
    if "/config.json" in files:  # `load` would prefer a SavedModel that was in this folder before.
        storage.remove(path / "saved_model.pb")


def latest(folder: Location) -> str | None:
    """Returns the path of the newest TensorFlow checkpoint, else of `last.ckpt`, else None."""
    if storage.is_file(folder / _INDEX_NAME) and (
        name := _parse_index(storage.read(folder / _INDEX_NAME))
    ):
        return name if "://" in name else str(folder / name)
    return str(folder / LAST_CHECKPOINT) if storage.is_file(folder / LAST_CHECKPOINT) else None


def _parse_index(index: bytes) -> str | None:
    """Returns the path that an index file names. TensorFlow parses it from a local copy."""
    with tempfile.TemporaryDirectory(prefix="orca-") as folder:
        Path(folder, _INDEX_NAME).write_bytes(index)
        state = tf.train.get_checkpoint_state(folder)
    return state.model_checkpoint_path.removeprefix(folder + os.sep) if state else None


def _with_ending(path: Location, ending: str) -> Location:
    return replace(path, path=path.path + ending)

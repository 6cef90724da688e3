"""Writes and reads an export's folder, on any store.

The files go into a new subfolder. One atomic write of the manifest then makes that subfolder the
current one, so an export that fails or is killed at any moment leaves the earlier one whole.
"""

from __future__ import annotations

import hashlib
import json
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress

from learn.errors import CheckpointError
from learn.state.archive import FileFormat
from orca.data import storage
from orca.data._storage.location import Location

MANIFEST = "orca-export.json"
FORMAT = FileFormat(version=1, remedy="Restore it from a copy, or export the model again.")

# A manifest may name only such a subfolder, so no other file is ever read or removed.
_SUBFOLDER = re.compile(r"model-[0-9a-f]{32}")
_FILE_NAME = re.compile(r"\w[\w.]*")


def check_target(folder: Location) -> None:
    """Raises if an export could not be written there, before any time is spent on making it."""
    if storage.is_file(folder):
        raise CheckpointError(
            f"{folder.redacted} is a file, and an export is a folder. Give another path."
        )


def write(folder: Location, files: Mapping[str, bytes]) -> None:
    """Makes these files the folder's export, and removes those of the export that it replaces."""
    subfolder = f"model-{uuid.uuid4().hex}"
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    manifest = json.dumps({**FORMAT.header(), "folder": subfolder, "sha256": digests}, indent=2)
    try:
        for name, content in files.items():
            storage.write(folder / subfolder / name, content)
        replaced = _current_subfolder(folder)
        storage.write(folder / MANIFEST, manifest.encode())
    except BaseException:
        with suppress(CheckpointError):
            if _current_subfolder(folder) != subfolder:  # A write that timed out may have worked.
                storage.remove(folder / subfolder)
        raise
    if replaced is not None:
        with suppress(CheckpointError):  # The new export is complete, and nothing reads these.
            storage.remove(folder / replaced)


def read(folder: Location) -> dict[str, bytes]:
    """Returns the export's files by name, after checking its version and their checksums."""
    if not storage.is_file(folder / MANIFEST):
        raise CheckpointError(
            f"{folder.redacted} is not an export, because there is no {MANIFEST} in it. Give the "
            "path that you gave to export(). A file that save() wrote is for an estimator's load()."
        )
    manifest = storage.read(folder / MANIFEST)
    try:
        return _read_files(folder, manifest)
    except CheckpointError:
        if (newer := storage.read(folder / MANIFEST)) == manifest:
            raise
        return _read_files(folder, newer)  # A new export has just replaced the one being read.


def _read_files(folder: Location, manifest: bytes) -> dict[str, bytes]:
    files = {}
    with FORMAT.reading(folder.redacted):
        index = json.loads(manifest)
        FORMAT.check_version(index, folder.redacted)
        subfolder, digests = index["folder"], index["sha256"]
        if not (_SUBFOLDER.fullmatch(subfolder) and all(map(_FILE_NAME.fullmatch, digests))):
            raise ValueError(f"{MANIFEST} names files outside the export")
        for name, digest in digests.items():
            if not storage.is_file(file := folder / subfolder / name):
                raise ValueError(f"{subfolder}/{name} is missing")
            files[name] = storage.read(file)
            if hashlib.sha256(files[name]).hexdigest() != digest:
                raise ValueError(f"the checksum of {subfolder}/{name} is wrong")
    return files


def _current_subfolder(folder: Location) -> str | None:
    """Returns the subfolder that the manifest names, or None if there is no readable manifest."""
    if storage.is_file(folder / MANIFEST):
        content = storage.read(folder / MANIFEST)
        with suppress(ValueError, TypeError, KeyError):
            if _SUBFOLDER.fullmatch(name := json.loads(content)["folder"]):
                return name
    return None

"""Reads and extends the zip and HDF5 files that Keras writes.

orca adds one member to such a file, its record, which Keras ignores. See `checkpoint.to_record`.
"""

import io
import json
import zipfile
import zlib
from typing import Any

import h5py
import numpy as np

from learn.state.archive import is_zip, verify_checksums

RECORD_NAME = "orca.ckpt"


def with_record(content: bytes, record: bytes) -> bytes:
    """Returns the file with the record added."""
    buffer = io.BytesIO(content)
    if is_zip(content):
        with zipfile.ZipFile(buffer, "a") as archive:
            archive.writestr(RECORD_NAME, record)
    else:
        with h5py.File(buffer, "r+") as file:
            checksum = _checksum(file)
            file.create_dataset(RECORD_NAME, data=np.frombuffer(record, np.uint8))
            file[RECORD_NAME].attrs["checksum"] = checksum
    return buffer.getvalue()


def record_of(content: bytes) -> bytes | None:
    """Returns the record, or None for a plain Keras file. Raises ValueError for a corrupt file."""
    if is_zip(content):
        verify_checksums(content)
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return archive.read(RECORD_NAME) if RECORD_NAME in archive.namelist() else None
    with h5py.File(io.BytesIO(content)) as file:
        if RECORD_NAME not in file:
            return None
        if file[RECORD_NAME].attrs["checksum"] != _checksum(file):
            raise ValueError("the checksum of its weights is wrong")
        return file[RECORD_NAME][()].tobytes()


def tied_to(record: bytes, weights: bytes) -> bytes:
    """Returns a record that is a file of its own, with a checksum of the weights beside it."""
    buffer = io.BytesIO(record)
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.comment = b"%08x" % zlib.crc32(weights)
    return buffer.getvalue()


def is_tied_to_other(record: bytes, weights: bytes) -> bool:
    """Returns whether the record has the checksum of other weights than these."""
    with zipfile.ZipFile(io.BytesIO(record)) as archive:
        return archive.comment not in (b"", b"%08x" % zlib.crc32(weights))


def version_and_config(content: bytes) -> tuple[str, Any]:
    """Returns the version of Keras that saved this whole model, and the model's configuration."""
    if is_zip(content):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            version = json.loads(archive.read("metadata.json"))["keras_version"]
            return version, json.loads(archive.read("config.json"))
    with h5py.File(io.BytesIO(content)) as file:
        configs = [file.attrs["model_config"], file.attrs.get("training_config", "{}")]
        return str(file.attrs["keras_version"]), [json.loads(config) for config in configs]


def has_layers_by_name(content: bytes) -> bool:
    """Returns whether this HDF5 file has Keras 2's layout, and not that of `.weights.h5`."""
    with h5py.File(io.BytesIO(content)) as file:
        return "layer_names" in file.attrs or "model_weights" in file


def _checksum(file: h5py.File) -> int:
    """Returns a checksum of the file's arrays, since HDF5 keeps none of its own."""
    checksums = []

    def add(name: str, member: Any) -> None:
        if isinstance(member, h5py.Dataset) and name != RECORD_NAME and member.dtype.kind != "O":
            checksums.append(zlib.crc32(np.asarray(member[()]).tobytes()))

    file.visititems(add)
    return sum(checksums)

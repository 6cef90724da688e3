"""Looks inside the files that Keras writes, and adds a record of ours that Keras passes over."""

import io
import json
import zipfile
import zlib
from typing import Any

import h5py
import numpy as np

RECORD = "orca.ckpt"
_ZIP = b"PK\x03\x04"


def is_zip(content: bytes) -> bool:
    return content.startswith(_ZIP)


def with_record(content: bytes, record: bytes) -> bytes:
    buffer = io.BytesIO(content)
    if is_zip(content):
        with zipfile.ZipFile(buffer, "a") as archive:
            archive.writestr(RECORD, record)
    else:
        with h5py.File(buffer, "r+") as file:
            checksum = _checksum(file)
            file.create_dataset(RECORD, data=np.frombuffer(record, np.uint8))
            file[RECORD].attrs["checksum"] = checksum
    return buffer.getvalue()


def record_of(content: bytes) -> bytes | None:
    """None for a file from plain Keras. Raises ValueError if the file's weights have changed."""
    if is_zip(content):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if member := archive.testzip():
                raise ValueError(f"the checksum of {member} is wrong")
            return archive.read(RECORD) if RECORD in archive.namelist() else None
    with h5py.File(io.BytesIO(content)) as file:
        if RECORD not in file:
            return None
        if file[RECORD].attrs["checksum"] != _checksum(file):
            raise ValueError("the checksum of its weights is wrong")
        return file[RECORD][()].tobytes()


def description_of(content: bytes) -> tuple[str, Any]:
    """The version of Keras that saved this whole model, and the model's configuration."""
    if is_zip(content):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            version = json.loads(archive.read("metadata.json"))["keras_version"]
            return version, json.loads(archive.read("config.json"))
    with h5py.File(io.BytesIO(content)) as file:
        configs = [file.attrs["model_config"], file.attrs.get("training_config", "{}")]
        return str(file.attrs["keras_version"]), [json.loads(config) for config in configs]


def has_layers_by_name(content: bytes) -> bool:
    """Whether this HDF5 file has Keras 2's layout, and not that of `.weights.h5`."""
    with h5py.File(io.BytesIO(content)) as file:
        return "layer_names" in file.attrs or "model_weights" in file


def _checksum(file: h5py.File) -> int:
    """HDF5 keeps none of its own."""
    checksums = []

    def add(name: str, member: Any) -> None:
        if isinstance(member, h5py.Dataset) and name != RECORD and member.dtype.kind != "O":
            checksums.append(zlib.crc32(np.asarray(member[()]).tobytes()))

    file.visititems(add)
    return sum(checksums)

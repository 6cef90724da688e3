"""Writes a fitted preprocessor as bytes, and reads it back.

The bytes are a zip. Its JSON index has the columns and their statistics, and each vocabulary is an
Arrow IPC stream. Only a function is pickled.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from learn.data import arrow_types as types
from learn.data.preprocessor import FittedPreprocessor
from learn.errors import CheckpointError
from learn.preprocessing.encoding import Feature, FittedTabularPreprocessor
from learn.preprocessing.function import FunctionPreprocessor
from learn.preprocessing.moments import Statistics
from learn.state.archive import Archive, ZipFormat
from learn.state.stored_code import PickledCode

_FORMAT = ZipFormat(
    version=1, index_name="preprocessor.json", remedy="Restore it from a copy, or save it again."
)
_FUNCTION = "function.pickle"


def to_bytes(preprocessor: FittedPreprocessor) -> bytes:
    if isinstance(preprocessor, FunctionPreprocessor):
        code = PickledCode.of(preprocessor.function)
        return _FORMAT.pack({"type": "function", "python": code.python}, {_FUNCTION: code.content})
    index, arrays = _describe(preprocessor)
    return _FORMAT.pack(index, {name: _to_stream(array) for name, array in arrays.items()})


def from_bytes(content: bytes, path: str, *, trusted: bool = False) -> FittedPreprocessor:
    """Reads a preprocessor. `path` names the file that held it, for messages."""
    with _FORMAT.open(content, path) as archive:
        if archive.index["type"] == "tabular":
            return _read_tabular(archive)
        code = PickledCode(archive.read(_FUNCTION), archive.index["python"])
    if not trusted:
        raise CheckpointError(
            f"The preprocessor in {path} is a Python function, so loading it runs code from that "
            "file. Pass trusted=True if you trust whoever wrote it."
        )
    return FunctionPreprocessor(code.load(f"The preprocessor function in {path}"))


def digest(preprocessor: FittedPreprocessor) -> str:
    """Returns a hash of all that a preprocessor has learnt. It does not take a function."""
    index, arrays = _describe(preprocessor)
    result = hashlib.sha256(json.dumps(index).encode())
    for array in filter(len, arrays.values()):
        # The values are hashed as text, since the bytes of a stream may vary with Arrow's release.
        texts = array if types.is_text(array.type) else array.cast(pa.large_string())
        _, ends, content = texts.buffers()
        offsets = np.frombuffer(ends, np.int64, len(texts) + 1, texts.offset * 8)
        result.update(np.diff(offsets, prepend=offsets[0]).tobytes())
        result.update(memoryview(content or b"")[offsets[0] : offsets[-1]])
    return result.hexdigest()


def _describe(preprocessor: FittedPreprocessor) -> tuple[dict[str, Any], dict[str, pa.Array]]:
    """Returns the index of the zip, and the arrays by the names of their members."""
    assert isinstance(preprocessor, FittedTabularPreprocessor)
    arrays: dict[str, pa.Array] = {}

    def add(array: pa.Array | None) -> str | None:
        if array is None:
            return None
        arrays[name := f"{len(arrays)}.arrows"] = array
        return name

    index = {
        "type": "tabular",
        "features": [vars(f) | {"vocabulary": add(f.vocabulary)} for f in preprocessor.features],
        "ids": preprocessor.ids,
        "class_names": {name: add(names) for name, names in preprocessor.class_names.items()},
        "num_classes": preprocessor.config.get("num_classes"),
    }
    return index, arrays


def _read_tabular(archive: Archive) -> FittedTabularPreprocessor:
    index, features = archive.index, []
    for fields in index["features"]:
        feature = Feature(**fields)
        if fields["statistics"] is not None:
            feature = replace(feature, statistics=Statistics(*fields["statistics"]))
        if fields["vocabulary"] is not None:
            feature = replace(feature, vocabulary=_from_stream(archive.read(fields["vocabulary"])))
        features.append(feature)
    classes = {
        name: _from_stream(archive.read(file)) for name, file in index["class_names"].items()
    }
    return FittedTabularPreprocessor(features, index["ids"], classes, index["num_classes"])


def _to_stream(array: pa.Array) -> bytes:
    batch, sink = pa.record_batch({"value": array}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return bytes(sink.getvalue())


def _from_stream(content: bytes) -> pa.Array:
    array = pa.ipc.open_stream(content).read_next_batch().column(0)
    array.validate(full=True)
    return array

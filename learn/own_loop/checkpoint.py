"""The content of a checkpoint of `orca.train`, and its file. See docs/reference/own-loop.md."""

from __future__ import annotations

import io
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

import cloudpickle

from learn.errors import CheckpointError
from learn.own_loop import pickling
from learn.own_loop.position import SavedPosition
from learn.plain import Codec
from learn.state.archive import ZipFormat

_FORMAT = ZipFormat(
    version=2,
    has_row_order=True,
    index_name="orca-train.json",
    written_by="orca.train's Checkpoint.save",
    remedy="For another library's files, use Checkpoint.from_directory.",
)


@dataclass(frozen=True)
class EncodedValue:
    """One value of a checkpoint's dict, as bytes that later training steps cannot change."""

    content: bytes = field(repr=False)
    is_plain: bool  # If not, it is an ordinary pickle, and decoding it runs code.

    @staticmethod
    def of(key: str, value: Any) -> EncodedValue:
        if (content := _TensorCodec().dumps(value)) is not None:
            return EncodedValue(content, is_plain=True)
        try:
            return EncodedValue(pickling.dumps(value), is_plain=False)
        except Exception as error:
            raise CheckpointError(
                f"The checkpoint's {key!r}, a {type(value).__name__}, cannot be pickled: {error}. "
                "Give its state instead, such as state_dict() or get_weights()."
            ) from None

    def decode(self, key: str) -> Any:
        try:
            return (_TensorCodec() if self.is_plain else cloudpickle).loads(self.content)
        except Exception as error:
            raise CheckpointError(
                f"The checkpoint's {key!r} cannot be read: {error}. Check that the classes and "
                "the library versions that it was saved with are available here."
            ) from error


@dataclass(frozen=True, kw_only=True)
class CheckpointData:
    """All that a checkpoint holds. Users see it through `orca.train.Checkpoint`."""

    # What the loop gave: either a dict's values, or a folder's files by their relative POSIX paths.
    values: dict[str, EncodedValue] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict, repr=False)

    # The worker adds these when the checkpoint is reported. They say which rows come next.
    seed: int | None = None
    positions: dict[str, SavedPosition] = field(default_factory=dict)  # by data set
    workers: int | None = None

    # The driver adds these. They say which run made the checkpoint, and whether it has finished.
    identity: dict[str, str] | None = None  # hashes of the run's settings and rows, by name
    code: str | None = None  # a hash of the loop's code
    finished: bool = False

    def position(self, dataset: str) -> SavedPosition:
        """Returns where the loop stood in a data set, which is its beginning if none is stored."""
        return self.positions.get(dataset, SavedPosition())


def pack(checkpoint: CheckpointData) -> bytes:
    """Returns the content of the checkpoint's file."""
    index = {
        "seed": checkpoint.seed,
        **_positions_to_index(checkpoint.positions),
        "workers": checkpoint.workers,
        "identity": checkpoint.identity,
        "code": checkpoint.code,
        "finished": checkpoint.finished,
        "values": [{"key": key, "plain": x.is_plain} for key, x in checkpoint.values.items()],
        "files": list(checkpoint.files),
    }
    members = {f"values/{n}": value.content for n, value in enumerate(checkpoint.values.values())}
    members |= {f"files/{name}": content for name, content in checkpoint.files.items()}
    return _FORMAT.pack(index, members)


def unpack(content: bytes, path: str, *, trusted: bool) -> CheckpointData:
    """Reads a checkpoint's file. That runs no code, but decoding a value that is not plain does.

    A file with such values is therefore refused unless it is `trusted`.
    """
    with _FORMAT.open(content, path) as archive:
        index = archive.index
        for name in index["files"]:
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise ValueError(f"its file {name!r} lies outside its folder")
        checkpoint = CheckpointData(
            values={
                entry["key"]: EncodedValue(archive.read(f"values/{number}"), bool(entry["plain"]))
                for number, entry in enumerate(index["values"])
            },
            files={name: archive.read(f"files/{name}") for name in index["files"]},
            seed=_optional_int(index["seed"]),
            positions={name: _position_from_index(index, name) for name in index["epochs"]},
            workers=_optional_int(index.get("workers")),
            identity=index.get("identity"),
            code=index.get("code"),
            finished=bool(index.get("finished")),
        )
    pickled = [key for key, value in checkpoint.values.items() if not value.is_plain]
    if pickled and not trusted:
        raise CheckpointError(
            f"{path} holds Python objects under {pickled}, and loading them runs code from the "
            "file. If you trust its source, use Checkpoint.load(path, trusted=True)."
        )
    return checkpoint


def _positions_to_index(positions: Mapping[str, SavedPosition]) -> dict[str, Any]:
    """Returns the index's entries for the positions. Each entry holds one field of all of them."""
    items = positions.items()
    return {
        "epochs": {name: p.epoch for name, p in items},
        "steps": {name: p.step for name, p in items},
        "calls": {name: p.call for name, p in items},
        "finished_calls": {name: p.finished_calls for name, p in items},
        "finished_passes": {name: p.finished_passes for name, p in items},
        "batchings": {name: p.batching for name, p in items},
        "intervals": {name: p.interval for name, p in items},
        "ended_epochs": {name: p.ended_epoch for name, p in items},
        "follows_set_epoch": [name for name, p in items if p.follows_set_epoch],
        "at_last_batch": [name for name, p in items if p.at_last_batch],
    }


def _position_from_index(index: Mapping[str, Any], name: str) -> SavedPosition:
    """Reads one data set's position. Every entry but "epochs" is optional in the format."""

    def entry(key: str, default: Any = None) -> Any:
        return index.get(key, {}).get(name, default)

    epoch, call = int(entry("epochs")), _optional_int(entry("calls", 0))
    return SavedPosition(
        epoch=epoch,
        step=int(entry("steps", 0)),
        call=call,
        finished_calls=int(entry("finished_calls", min(epoch, 1) if call is None else call)),
        finished_passes=int(entry("finished_passes", 0)),
        batching=entry("batchings"),
        interval=_optional_int(entry("intervals")),
        ended_epoch=_optional_int(entry("ended_epochs")),
        follows_set_epoch=name in index.get("follows_set_epoch", ()),
        at_last_batch=name in index.get("at_last_batch", ()),
    )


def _optional_int(number: Any) -> int | None:
    return None if number is None else int(number)


class _TensorCodec(Codec):
    """Encodes the tensors of either framework. Those of TensorFlow come back as NumPy arrays.

    It imports torch only to decode one of torch's tensors.
    """

    def pack_tensor(self, value: Any) -> Any:
        if (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor):
            buffer = io.BytesIO()
            # The copy matters, because a view would be saved with all of its storage.
            torch.save(value.detach().to("cpu", copy=True), buffer)
            return "torch", buffer.getvalue()
        library = type(value).__module__.partition(".")[0]
        if library in ("tensorflow", "keras", "tf_keras") and hasattr(type(value), "numpy"):
            # Of a distributed variable it takes the local copy, since a full read is a collective.
            copies = getattr(value, "values", None)
            return "numpy", (copies[0] if isinstance(copies, tuple) else value).numpy()
        return None

    def unpack_tensor(self, packed: Any) -> Any:
        library, content = packed
        if library != "torch":
            return content
        import torch

        return torch.load(io.BytesIO(content), weights_only=True)

"""The file that holds a loop's checkpoint. docs/own-loop.md describes the format."""

import io
import json
import zipfile
from pathlib import PurePosixPath

from learn.data.plan import ORDER_VERSION
from learn.errors import CheckpointError, DamagedFileError
from learn.own_loop.contents import Contents, Value

FORMAT_VERSION = 2
_INDEX = "orca-train.json"


def pack(contents: Contents) -> bytes:
    index = {
        "format": FORMAT_VERSION,
        "order": ORDER_VERSION,
        "seed": contents.seed,
        "epochs": contents.epochs,
        "steps": contents.steps,
        "calls": contents.calls,
        "finished_calls": contents.finished_calls,
        "finished_passes": contents.finished_passes,
        "batchings": contents.batchings,
        "intervals": contents.intervals,
        "ended_epochs": contents.ended_epochs,
        "follows_set_epoch": contents.follows_set_epoch,
        "at_last_batch": contents.at_last_batch,
        "workers": contents.workers,
        "identity": contents.identity,
        "code": contents.code,
        "finished": contents.finished,
        "values": [{"key": key, "plain": x.is_plain} for key, x in contents.values.items()],
        "files": list(contents.files),
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(_INDEX, json.dumps(index))
        for number, value in enumerate(contents.values.values()):
            archive.writestr(f"values/{number}", value.content)
        for name, content in contents.files.items():
            archive.writestr(f"files/{name}", content)
    return buffer.getvalue()


def unpack(content: bytes, path: str, *, trusted: bool) -> Contents:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            contents = _read(archive, path)
    except CheckpointError:
        raise
    except Exception as error:
        raise DamagedFileError(
            f"{path} is damaged, or is not a file that orca.train's Checkpoint.save wrote "
            f"({error}). For another library's files, use Checkpoint.from_directory."
        ) from None
    code = [key for key, value in contents.values.items() if not value.is_plain]
    if code and not trusted:
        raise CheckpointError(
            f"{path} holds Python objects under {code}, and loading them runs code from the "
            "file. If you trust its source, use Checkpoint.load(path, trusted=True)."
        )
    return contents


def _read(archive: zipfile.ZipFile, path: str) -> Contents:
    index = json.loads(archive.read(_INDEX))
    if index["format"] > FORMAT_VERSION or index["order"] > ORDER_VERSION:
        raise CheckpointError(f"{path} was saved by a newer orca. Upgrade orca to load it.")
    for name in index["files"]:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ValueError(f"its file {name!r} lies outside its folder")
    return Contents(
        values={
            entry["key"]: Value(archive.read(f"values/{number}"), bool(entry["plain"]))
            for number, entry in enumerate(index["values"])
        },
        files={name: archive.read(f"files/{name}") for name in index["files"]},
        seed=_optional(index["seed"]),
        epochs=_counts(index["epochs"]),
        steps=_counts(index.get("steps", {})),
        calls={name: _optional(call) for name, call in index.get("calls", {}).items()},
        finished_calls=_counts(index.get("finished_calls", {})),
        finished_passes=_counts(index.get("finished_passes", {})),
        batchings=dict(index.get("batchings", {})),
        intervals={name: _optional(count) for name, count in index.get("intervals", {}).items()},
        ended_epochs={name: _optional(n) for name, n in index.get("ended_epochs", {}).items()},
        follows_set_epoch=tuple(index.get("follows_set_epoch", ())),
        at_last_batch=tuple(index.get("at_last_batch", ())),
        workers=_optional(index.get("workers")),
        identity=index.get("identity"),
        code=index.get("code"),
        finished=bool(index.get("finished")),
    )


def _counts(by_name: dict[str, int]) -> dict[str, int]:
    return {name: int(count) for name, count in by_name.items()}


def _optional(number: int | None) -> int | None:
    return None if number is None else int(number)

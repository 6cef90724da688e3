"""The file from which a call of fit is resumed. docs/recovery.md describes the format."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from learn.data.plan import ORDER_VERSION
from learn.errors import CheckpointError, DamagedFileError
from learn.state.snapshot import FitPosition, Snapshot, StateHandle
from orca.learn._recovery.identity import RunIdentity

FORMAT_VERSION = 2
_INDEX = "orca-checkpoint.json"


@dataclass(frozen=True, kw_only=True)
class SavedRun:
    """The snapshots from which a call of fit can continue."""

    start: Snapshot  # of the current epoch. That of the call's first epoch has no bookmark.
    midway: Snapshot | None = None
    order: str | None = None  # stands for the batches that `midway` has trained on
    identity: RunIdentity | None = None  # None in format 1, and without a model_dir

    @property
    def latest(self) -> Snapshot:
        return self.midway or self.start

    @property
    def is_finished(self) -> bool:
        position = self.latest.position
        return position is not None and position.finished


@dataclass(frozen=True)
class StateFormat:
    """How a framework's state goes into a file and comes out again, running no code from it."""

    name: str
    to_file: Callable[[Snapshot], bytes | None]
    from_file: Callable[[bytes, str], bytes]


def pack(point: SavedRun, states: StateFormat) -> bytes:
    buffer, names = io.BytesIO(), dict[bytes, str]()
    with zipfile.ZipFile(buffer, "w") as archive:

        def stored(content: bytes | None) -> str | None:
            if content is not None and content not in names:
                names[content] = f"parts/{len(names)}"
                archive.writestr(names[content], content)
            return None if content is None else names[content]

        def marked(mark: FitPosition) -> dict[str, Any]:
            results = [list(map(stored, ranks)) for ranks in mark.results]
            notes = [{key: stored(note) for key, note in own.items()} for own in mark.worker_states]
            fields = {key: value for key, value in vars(mark).items() if key != "worker_states"}
            return fields | {"results": results, "notes": notes}

        def described(snapshot: Snapshot) -> dict[str, Any]:
            state, mark = stored(states.to_file(snapshot)), snapshot.position
            fields = {key: value for key, value in vars(snapshot).items() if key != "position"}
            return fields | {"state": state, "bookmark": mark and marked(mark)}

        index = {
            "format": FORMAT_VERSION,
            "order": ORDER_VERSION,
            "framework": states.name,
            "identity": point.identity and vars(point.identity),
            "data": point.order,
            "start": described(point.start),
            "midway": point.midway and described(point.midway),
        }
        archive.writestr(_INDEX, json.dumps(index, default=float))
    return buffer.getvalue()


def unpack(content: bytes, path: str, states: StateFormat) -> SavedRun:
    with _opened(content, path) as (archive, index):
        if index["framework"] != states.name:
            raise CheckpointError(
                f"{path} is the checkpoint of a {index['framework']} model, and this is a "
                f"{states.name} one. Give this estimator a model_dir of its own."
            )
        parts: dict[Any, Any] = {name: archive.read(name) for name in archive.namelist()}
        parts[None] = None

        def built(saved: dict[str, Any]) -> Snapshot:
            if mark := saved.pop("bookmark"):
                results = tuple(tuple(parts[name] for name in ranks) for ranks in mark["results"])
                notes = tuple(
                    {k: parts[name] for k, name in own.items()} for own in mark.pop("notes")
                )
                mark = FitPosition(**mark | {"results": results, "worker_states": notes})
            state = saved["state"] and StateHandle(states.from_file(parts[saved["state"]], path))
            own = {"history": tuple(saved["history"]), "state": state, "position": mark}
            return Snapshot(**saved | own)

        return SavedRun(
            start=built(index["start"]),
            midway=index["midway"] and built(index["midway"]),
            order=index["data"],
            identity=_identity(index),
        )


def identity_in(content: bytes, path: str) -> RunIdentity | None:
    """Reads only the identity, so the checkpoint may be of any framework."""
    with _opened(content, path) as (_, index):
        return _identity(index)


def _identity(index: dict[str, Any]) -> RunIdentity | None:
    return RunIdentity(**index["identity"]) if index.get("identity") else None


@contextmanager
def _opened(content: bytes, path: str) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            index = json.loads(archive.read(_INDEX))
            if index["format"] > FORMAT_VERSION or index["order"] > ORDER_VERSION:
                raise CheckpointError(
                    f"{path} was saved by a newer orca. Upgrade orca to resume it."
                )
            yield archive, index
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        raise DamagedFileError(f"{path} is damaged ({error})") from None

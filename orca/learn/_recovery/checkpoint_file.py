"""The file from which a call of fit is resumed. docs/recovery.md describes the format."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from learn.errors import CheckpointError
from learn.plan import ORDER_VERSION
from learn.snapshot import Bookmark, Snapshot

FORMAT_VERSION = 1
_INDEX = "orca-checkpoint.json"


@dataclass(frozen=True, kw_only=True)
class ResumePoint:
    order: str | None = None  # see Supply.order. None until the rows are converted.
    start: Snapshot  # of the current epoch. The call's first has no bookmark.
    midway: Snapshot | None = None


@dataclass(frozen=True)
class StateFormat:
    """How a framework's state goes into a file and comes out again, running no code from it."""

    name: str
    to_file: Callable[[Snapshot], bytes | None]
    from_file: Callable[[bytes, str], bytes]


class DamageError(Exception):
    """The bytes are not those that were written."""


def pack(trail: ResumePoint, states: StateFormat) -> bytes:
    buffer, names = io.BytesIO(), dict[bytes, str]()
    with zipfile.ZipFile(buffer, "w") as archive:

        def stored(content: bytes | None) -> str | None:
            if content is not None and content not in names:
                names[content] = f"parts/{len(names)}"
                archive.writestr(names[content], content)
            return None if content is None else names[content]

        def marked(mark: Bookmark) -> dict[str, Any]:
            results = [list(map(stored, ranks)) for ranks in mark.results]
            notes = [{key: stored(note) for key, note in own.items()} for own in mark.notes]
            return vars(mark) | {"results": results, "notes": notes}

        def described(snapshot: Snapshot) -> dict[str, Any]:
            state, mark = stored(states.to_file(snapshot)), snapshot.bookmark
            return vars(snapshot) | {"state": state, "bookmark": mark and marked(mark)}

        index = {
            "format": FORMAT_VERSION,
            "order": ORDER_VERSION,
            "framework": states.name,
            "data": trail.order,
            "start": described(trail.start),
            "midway": trail.midway and described(trail.midway),
        }
        archive.writestr(_INDEX, json.dumps(index, default=float))
    return buffer.getvalue()


def unpack(content: bytes, path: str, states: StateFormat) -> ResumePoint:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            parts: dict[Any, Any] = {name: archive.read(name) for name in archive.namelist()}
        index = json.loads(parts[_INDEX])
        if index["format"] > FORMAT_VERSION or index["order"] > ORDER_VERSION:
            raise CheckpointError(f"{path} was saved by a newer orca. Upgrade orca to resume it.")
        if index["framework"] != states.name:
            raise CheckpointError(
                f"{path} is the checkpoint of a {index['framework']} model, and this is a "
                f"{states.name} one. Give this estimator a model_dir of its own."
            )
        parts[None] = None

        def built(saved: dict[str, Any]) -> Snapshot:
            if mark := saved["bookmark"]:
                results = tuple(tuple(parts[name] for name in ranks) for ranks in mark["results"])
                notes = tuple({k: parts[name] for k, name in own.items()} for own in mark["notes"])
                mark = Bookmark(**mark | {"results": results, "notes": notes})
            state = saved["state"] and states.from_file(parts[saved["state"]], path)
            own = {"history": tuple(saved["history"]), "state": state, "bookmark": mark}
            return Snapshot(**saved | own)

        midway = index["midway"] and built(index["midway"])
        return ResumePoint(order=index["data"], start=built(index["start"]), midway=midway)
    except CheckpointError:
        raise
    except Exception as error:
        raise DamageError(f"{path} is damaged ({error})") from None

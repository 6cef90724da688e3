"""Writes files so that a failure leaves the old ones whole, out of the steps that a store has."""

import re
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial

from orca.data._storage.location import Location
from orca.data._storage.store import Content, Store
from orca.data._storage.waiting import unbroken, within

_SCRATCH = re.compile(r"\.orca-[0-9a-f]{32}\..*", re.DOTALL)
_TIDY_SECONDS = 5


def scratch(folder: Location, ending: str) -> Location:
    """A new name that Spark and our listings pass over."""
    return folder / f".orca-{uuid.uuid4().hex}.{ending}"


def is_scratch(location: Location) -> bool:
    return _SCRATCH.fullmatch(location.name) is not None


def write_all(store: Store, contents: Mapping[Location, Content]) -> None:
    contents = {store.followed(target): content for target, content in contents.items()}
    found = {target: entry for target in contents if (entry := store.entry(target))}
    if any(entry.is_folder for entry in found.values()):
        raise IsADirectoryError("it is a folder")
    if store.writes_whole and len(contents) == 1:
        store.write(*next(iter(contents.items())))
        return
    partials: dict[Location, Location] = {}
    try:
        for target, content in contents.items():
            partials[target] = scratch(target.parent, "partial")
            store.write(partials[target], content)
            if target in found:
                store.copy_permissions(target, partials[target])
        set_aside = list(found) if len(contents) > 1 else []
        unbroken(partial(replace_all, store, partials, set_aside=set_aside))
    except BaseException:
        with suppress(OSError):  # briefly, since the store may be what has failed
            within(_TIDY_SECONDS, partial(discard, store, partials.values()))
        raise


def replace_all(
    store: Store, partials: Mapping[Location, Location], *, set_aside: Collection[Location]
) -> None:
    """Moves each partial to its target. The old files go first, so that the two never mix."""
    olds: dict[Location, Location] = {}
    placed: list[Location] = []
    try:
        for target in set_aside:
            olds[target] = scratch(target.parent, f"old.{target.name[-50:]}")
            store.move(target, olds[target])
        for target, new in partials.items():
            if olds or len(partials) > 1:  # a lone move leaves nothing to undo
                placed.append(target)
            store.move(new, target)
    except BaseException as error:
        try:
            _undo(store, placed, olds)
        except OSError:
            if olds:
                kept = ", ".join(old.redacted for old in olds.values())
                raise OSError(f"{error}. Old files that are missing lie at {kept}") from error
        raise
    discard(store, olds.values())


def discard(store: Store, files: Collection[Location]) -> None:
    """As far as it can. What stays is hidden, and does no harm."""
    for file in files:
        try:
            store.remove_file(file)
        except TimeoutError:
            return
        except OSError:
            continue


def _undo(store: Store, placed: list[Location], olds: Mapping[Location, Location]) -> None:
    """Looks before each step, since the one that failed may have taken effect."""
    for target in placed:
        if store.entry(target) is not None:
            store.remove_file(target)
    for target, old in olds.items():
        if store.entry(old) is not None:
            if store.entry(target) is None:
                store.move(old, target)
            else:
                discard(store, [old])  # a store that moves by copying had got as far as the copy

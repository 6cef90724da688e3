"""Writes files on any store so that a failure leaves the old ones intact.

New content is written under a temporary name and then renamed. When several files belong
together, the old ones are first renamed to backups, which are restored if anything fails.
"""

import re
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial

from orca.data._storage.location import Location
from orca.data._storage.store import Content, Store
from orca.data._storage.timeouts import call_uninterrupted, call_with_timeout

_TEMPORARY_NAME = re.compile(r"\.orca-[0-9a-f]{32}\..*", re.DOTALL)
_CLEANUP_SECONDS = 5


def temporary_file(folder: Location, suffix: str) -> Location:
    """Returns an unused name in the folder, which Spark and `storage.entries` both skip."""
    return folder / f".orca-{uuid.uuid4().hex}.{suffix}"


def is_temporary(location: Location) -> bool:
    return _TEMPORARY_NAME.fullmatch(location.name) is not None


def write_all(store: Store, contents: Mapping[Location, Content]) -> None:
    """Writes either all the files or none of them."""
    contents = {store.resolve_links(target): content for target, content in contents.items()}
    existing = {target: entry for target in contents if (entry := store.entry(target))}
    if any(entry.is_folder for entry in existing.values()):
        raise IsADirectoryError("it is a folder")
    if store.has_atomic_writes and len(contents) == 1:
        store.write(*next(iter(contents.items())))
        return
    new_files: dict[Location, Location] = {}
    try:
        for target, content in contents.items():
            new_files[target] = temporary_file(target.parent, "partial")
            store.write(new_files[target], content)
            if target in existing:
                store.copy_permissions(target, new_files[target])
        back_up = list(existing) if len(contents) > 1 else []
        call_uninterrupted(partial(replace_all, store, new_files, back_up=back_up))
    except BaseException:
        with suppress(OSError):  # The wait is short, since the store may be what has failed.
            call_with_timeout(partial(try_remove, store, new_files.values()), _CLEANUP_SECONDS)
        raise


def replace_all(
    store: Store, new_files: Mapping[Location, Location], *, back_up: Collection[Location]
) -> None:
    """Renames each new file to its target, which is its key, and rolls back on a failure.

    The targets in `back_up` are all moved away first, so that old and new files never mix.
    """
    backups: dict[Location, Location] = {}
    replaced: list[Location] = []
    try:
        for target in back_up:
            backups[target] = temporary_file(target.parent, f"old.{target.name[-50:]}")
            store.move(target, backups[target])
        for target, new_file in new_files.items():
            if backups or len(new_files) > 1:  # A single rename leaves nothing to roll back.
                replaced.append(target)
            store.move(new_file, target)
    except BaseException as error:
        try:
            _roll_back(store, replaced, backups)
        except OSError:
            if backups:
                paths = ", ".join(backup.redacted for backup in backups.values())
                raise OSError(
                    f"{error}. Some old files could not be put back, and are now at {paths}"
                ) from error
        raise
    try_remove(store, backups.values())


def try_remove(store: Store, files: Collection[Location]) -> None:
    """Removes temporary files and ignores failures, since a leftover is hidden and harmless."""
    for file in files:
        try:
            store.remove_file(file)
        except TimeoutError:
            return
        except OSError:
            continue


def _roll_back(
    store: Store, replaced: list[Location], backups: Mapping[Location, Location]
) -> None:
    """Restores the old files. It checks each one, because a failed move may have taken effect."""
    for target in replaced:
        if store.entry(target) is not None:
            store.remove_file(target)
    for target, backup in backups.items():
        if store.entry(backup) is None:
            continue
        if store.entry(target) is None:
            store.move(backup, target)
        else:  # The store moves by copying, and failed before it deleted the original.
            try_remove(store, [backup])

"""Describes and writes tar archives whose names are hashes of their contents.

An archive that was uploaded before can thus be recognized without writing it again. conda-pack and
venv-pack are not used because both refuse editable installs, and venv-pack omits the interpreter.
"""

from __future__ import annotations

import hashlib
import io
import os
import tarfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

_LAYOUT_VERSION = 1


@dataclass(frozen=True)
class Link:
    """A symbolic link inside an archive."""

    target: str


Member = Path | Link | bytes  # bytes are written as an executable file


@dataclass(frozen=True)
class Bundle:
    """The description of an archive that has not been written yet."""

    kind: str  # the first part of its name
    title: str  # what messages call it
    members: Mapping[str, Member]

    @cached_property
    def name(self) -> str:
        """A name that changes with the path, size or modification time of any member.

        Bytecode is ignored, because merely using an environment creates it.
        """
        fingerprints = [
            (name, _fingerprint(member))
            for name, member in sorted(self.members.items())
            if "__pycache__" not in name
        ]
        digest = hashlib.sha256(ascii((_LAYOUT_VERSION, fingerprints)).encode()).hexdigest()
        return f"{self.kind}-{digest[:20]}"

    def write(self, file: IO[bytes]) -> None:
        # It is not compressed, because gzip would take several times as long as all the rest.
        with tarfile.TarFile(None, "w", file, tarfile.GNU_FORMAT, copybufsize=1 << 20) as archive:
            for name, member in self.members.items():
                _add(archive, tarfile.TarInfo(name), member)
        file.flush()


def tree(
    root: Path, name: str = "", skip: Callable[[Path], bool] = lambda path: False
) -> dict[str, Member]:
    """Returns the files in `root` as members under `name`. A link out of `root` is followed."""
    members: dict[str, Member] = {}
    real_root = root.resolve()

    def visit(path: Path, name: str, followed: tuple[Path, ...]) -> None:
        if path.is_symlink():
            if not path.exists() or (target := path.resolve()) in followed:
                return
            if not followed and target.is_relative_to(real_root):
                members[name] = Link(os.path.relpath(target, path.parent.resolve()))
                return
            if real_root.is_relative_to(target):  # following it would lead back into `root`
                return
            followed = (*followed, target)
        expand(path, name, followed)

    def expand(path: Path, name: str, followed: tuple[Path, ...]) -> None:
        if path.is_dir():
            for child in sorted(path.iterdir()):
                if not skip(child):
                    visit(child, f"{name}/{child.name}".lstrip("/"), followed)
        elif path.is_file():
            members[name] = path

    expand(root, name, ())
    return members


def _fingerprint(member: Member) -> object:
    if not isinstance(member, Path):
        return member
    status = member.stat()
    return status.st_size, status.st_mtime_ns


def _add(archive: tarfile.TarFile, entry: tarfile.TarInfo, member: Member) -> None:
    if isinstance(member, Path):
        with member.open("rb") as file:
            status = os.fstat(file.fileno())
            # Keep its modification time, by which Python checks that bytecode is current.
            entry.size, entry.mtime = status.st_size, int(status.st_mtime)
            entry.mode = 0o755 if status.st_mode & 0o100 else 0o644
            archive.addfile(entry, file)
    elif isinstance(member, Link):
        entry.type, entry.linkname = tarfile.SYMTYPE, member.target
        archive.addfile(entry)
    else:
        entry.size, entry.mode = len(member), 0o755
        archive.addfile(entry, io.BytesIO(member))

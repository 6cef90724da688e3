"""Archives that are named by what they hold, so that one already made can be recognised.

conda-pack and venv-pack refuse editable installs, and venv-pack leaves the interpreter behind.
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
    target: str


Member = Path | Link | bytes  # bytes are written as an executable file


@dataclass(frozen=True)
class Bundle:
    """An archive that has not been written yet."""

    kind: str
    title: str  # for the user
    members: Mapping[str, Member]

    @cached_property
    def name(self) -> str:
        """Changes with any name, size or time but those of bytecode, which comes with use."""
        states = [
            (name, _state(member))
            for name, member in sorted(self.members.items())
            if "__pycache__" not in name
        ]
        digest = hashlib.sha256(ascii((_LAYOUT_VERSION, states)).encode()).hexdigest()
        return f"{self.kind}-{digest[:20]}"

    def write(self, file: IO[bytes]) -> None:
        # Not compressed: gzip would take several times as long as everything else together.
        with tarfile.TarFile(None, "w", file, tarfile.GNU_FORMAT, copybufsize=1 << 20) as archive:
            for name, member in self.members.items():
                _add(archive, tarfile.TarInfo(name), member)
        file.flush()


def tree(
    root: Path, name: str = "", skip: Callable[[Path], bool] = lambda path: False
) -> dict[str, Member]:
    """The files in `root`, by their names under `name`. A link that leaves `root` is followed."""
    members: dict[str, Member] = {}
    real_root = root.resolve()

    def visit(path: Path, name: str, followed: tuple[Path, ...]) -> None:
        if path.is_symlink():
            if not path.exists() or (target := path.resolve()) in followed:
                return
            if not followed and target.is_relative_to(real_root):
                members[name] = Link(os.path.relpath(target, path.parent.resolve()))
                return
            if real_root.is_relative_to(target):  # it leads back here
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


def _state(member: Member) -> object:
    if not isinstance(member, Path):
        return member
    found = member.stat()
    return found.st_size, found.st_mtime_ns


def _add(archive: tarfile.TarFile, entry: tarfile.TarInfo, member: Member) -> None:
    if isinstance(member, Path):
        with member.open("rb") as file:
            found = os.fstat(file.fileno())
            # With its time, by which Python knows that the bytecode is current.
            entry.size, entry.mtime = found.st_size, int(found.st_mtime)
            entry.mode = 0o755 if found.st_mode & 0o100 else 0o644
            archive.addfile(entry, file)
    elif isinstance(member, Link):
        entry.type, entry.linkname = tarfile.SYMTYPE, member.target
        archive.addfile(entry)
    else:
        entry.size, entry.mode = len(member), 0o755
        archive.addfile(entry, io.BytesIO(member))

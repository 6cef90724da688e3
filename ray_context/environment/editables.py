"""Editable installs, whose code lies outside the environment and changes more often than it."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import re
import site
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from ray_context.environment import archives
from ray_context.environment.archives import Bundle, Member


def bundle() -> Bundle | None:
    """Their packages and modules, laid out to go on `sys.path`. None if there are none."""
    members: dict[str, Member] = {}
    for name, path in _sources():
        members |= archives.tree(path, name, lambda p: p.name.startswith((".", "__pycache__")))
    return Bundle("editable", "the editable installs", members) if members else None


def hooks() -> set[Path]:
    """The .pth files by which the environment finds them on this machine."""
    return {
        Path(str(file.locate()))
        for distribution in _distributions()
        for file in distribution.files or ()
        if file.suffix == ".pth"
    }


def _sources() -> Iterator[tuple[str, Path]]:
    """Build tools make an install editable in three ways, and no standard says which is used."""
    for folder in _added_folders():
        for path in sorted(folder.iterdir()):
            is_package = (path / "__init__.py").exists() or (folder.name == "src" and path.is_dir())
            is_module = (is_package and path.name.isidentifier()) or path.suffix in (".py", ".so")
            if is_module and not _is_hidden(path):
                yield path.name, path
    for name, finder in list(sys.modules.items()):
        if name.startswith("__editable__"):  # setuptools'
            for module, place in getattr(finder, "MAPPING", {}).items():
                yield module.replace(".", "/"), Path(place)
    for distribution in _distributions():
        names = distribution.read_text("top_level.txt") or re.sub(r"[-.]", "_", distribution.name)
        for name in filter(str.isidentifier, names.split()):
            if spec := importlib.util.find_spec(name):
                for place in spec.submodule_search_locations or ():
                    yield name, Path(place)
                if spec.origin and spec.submodule_search_locations is None:
                    yield Path(spec.origin).name, Path(spec.origin)


def _is_hidden(path: Path) -> bool:
    """Whether another module of its name comes first here. In a container, it would not."""
    name = path.name.partition(".")[0]
    spec = importlib.machinery.PathFinder.find_spec(name)
    return bool(
        spec and spec.origin and not Path(spec.origin).resolve().is_relative_to(path.parent)
    )


def _added_folders() -> Iterator[Path]:
    for packages in map(Path, _site_packages()):
        for hook in sorted(packages.glob("*.pth")):
            for line in hook.read_text(errors="replace").splitlines():
                if line.strip() and not line.startswith(("#", "import ", "import\t")):
                    folder = (packages / line.rstrip()).resolve()
                    if folder.is_dir() and not folder.is_relative_to(packages.resolve()):
                        yield folder


def _distributions() -> Iterator[metadata.Distribution]:
    for distribution in metadata.distributions(path=_site_packages()):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            yield distribution


def _site_packages() -> list[str]:
    return [folder for folder in site.getsitepackages() if folder in sys.path]

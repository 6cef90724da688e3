"""Packs the editable installs, whose code lies outside the environment and changes more often."""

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
    """Returns their packages and modules, laid out for `sys.path`, or None if there are none."""
    members: dict[str, Member] = {}
    for name, path in _sources():
        members |= archives.tree(path, name, lambda p: p.name.startswith((".", "__pycache__")))
    return Bundle("editable", "the editable installs", members) if members else None


def pth_files() -> set[Path]:
    """Returns the .pth files through which the environment finds them on this machine."""
    return {
        Path(str(file.locate()))
        for distribution in _editable_distributions()
        for file in distribution.files or ()
        if file.suffix == ".pth"
    }


def _sources() -> Iterator[tuple[str, Path]]:
    """Yields the name in the archive and the path of each editable package or module.

    Build tools make an install editable in three ways, and no standard says which one is used: a
    folder in a .pth file, setuptools' import hook, or some other import hook.
    """
    for folder in _pth_folders():
        for path in sorted(folder.iterdir()):
            is_package = (path / "__init__.py").exists() or (folder.name == "src" and path.is_dir())
            is_module = (is_package and path.name.isidentifier()) or path.suffix in (".py", ".so")
            if is_module and not _is_shadowed(path):
                yield path.name, path
    for name, finder in list(sys.modules.items()):
        if name.startswith("__editable__"):
            for module, location in getattr(finder, "MAPPING", {}).items():
                yield module.replace(".", "/"), Path(location)
    for distribution in _editable_distributions():
        names = distribution.read_text("top_level.txt") or re.sub(r"[-.]", "_", distribution.name)
        for name in filter(str.isidentifier, names.split()):
            if spec := importlib.util.find_spec(name):
                for location in spec.submodule_search_locations or ():
                    yield name, Path(location)
                if spec.origin and spec.submodule_search_locations is None:
                    yield Path(spec.origin).name, Path(spec.origin)


def _is_shadowed(path: Path) -> bool:
    """Returns whether another module of this name wins here. In a container, this one would."""
    name = path.name.partition(".")[0]
    spec = importlib.machinery.PathFinder.find_spec(name)
    return bool(
        spec and spec.origin and not Path(spec.origin).resolve().is_relative_to(path.parent)
    )


def _pth_folders() -> Iterator[Path]:
    """Yields the folders outside site-packages that .pth files add to `sys.path`."""
    for packages in map(Path, _site_packages()):
        for pth_file in sorted(packages.glob("*.pth")):
            for line in pth_file.read_text(errors="replace").splitlines():
                if line.strip() and not line.startswith(("#", "import ", "import\t")):
                    folder = (packages / line.rstrip()).resolve()
                    if folder.is_dir() and not folder.is_relative_to(packages.resolve()):
                        yield folder


def _editable_distributions() -> Iterator[metadata.Distribution]:
    for distribution in metadata.distributions(path=_site_packages()):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            yield distribution


def _site_packages() -> list[str]:
    return [folder for folder in site.getsitepackages() if folder in sys.path]

"""`extra_python_lib`: the user's modules, laid out for Ray's and Spark's workers to import."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import uuid
import zipfile
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path

from ray_context.errors import ContextError

# Set for a script that yarn-cluster has submitted: its files and settings have come along.
ALL_SUBMITTED = "ORCA_ALL_SUBMITTED"
_LEFT_OUT = shutil.ignore_patterns("__pycache__", ".*")


def parse(value: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> tuple[Path, ...]:
    """Checks a comma-separated string, or a list, of .py files, archives and folders."""
    if ALL_SUBMITTED in os.environ:
        return ()
    if isinstance(value, str | os.PathLike):
        value = [name.strip() for name in os.fspath(value).split(",") if name.strip()]
    paths = tuple(Path(os.path.abspath(os.path.expanduser(name))) for name in value)
    if "SPARK_YARN_STAGING_DIR" in os.environ:  # spark-submit has put the driver in a container
        if absent := [str(path) for path in paths if not (path.exists() or _came_along(path))]:
            raise ContextError(
                f"extra_python_lib names {absent}, which stayed on the submitting machine. Give "
                "those files to spark-submit with --py-files, and leave extra_python_lib out."
            )
        paths = tuple(path for path in paths if path.exists())
    for path in paths:
        if not path.exists():
            raise ContextError(f"extra_python_lib names {path}, which does not exist.")
        if not (path.is_dir() or path.suffix == ".py" or zipfile.is_zipfile(path)):
            raise ContextError(
                f"extra_python_lib takes .py files, .zip files and folders, and {path} is none."
            )
    return paths


def _came_along(path: Path) -> bool:
    """Whether spark-submit's --py-files has brought an archive or a module of this name."""
    is_archive = path.stem in {Path(entry).stem for entry in sys.path}
    return is_archive or PathFinder.find_spec(path.stem) is not None


def lay_out(paths: Iterable[Path], folder: Path) -> None:
    """Fills `folder` so that it can go on `sys.path`.

    A folder with an `__init__.py` is a package. Any other holds modules, as an archive does.
    """
    folder.mkdir(exist_ok=True)
    for path in paths:
        if path.is_dir():
            target = folder / path.name if (path / "__init__.py").exists() else folder
            shutil.copytree(path, target, ignore=_LEFT_OUT, dirs_exist_ok=True)
        elif path.suffix == ".py":
            shutil.copy(path, folder)
        else:
            shutil.unpack_archive(path, folder, "zip")


def archive(paths: Iterable[Path], folder: Path) -> str:
    """Writes them all into one zip file in `folder`, under a name that no other has."""
    with tempfile.TemporaryDirectory() as laid_out:
        lay_out(paths, Path(laid_out))
        return shutil.make_archive(str(folder / f"orca-{uuid.uuid4().hex}"), "zip", laid_out)

"""Prepares the user's modules from `extra_python_lib` for Ray's and Spark's workers to import."""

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

# This variable is set for a script that our yarn-cluster mode has submitted. Its files and its
# settings are already part of the application.
ALL_SUBMITTED = "ORCA_ALL_SUBMITTED"
_IGNORED = shutil.ignore_patterns("__pycache__", ".*")


def parse(value: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> tuple[Path, ...]:
    """Returns the paths in a comma-separated string or a list of .py files, zips and folders."""
    if ALL_SUBMITTED in os.environ:
        return ()
    if isinstance(value, str | os.PathLike):
        value = [name.strip() for name in os.fspath(value).split(",") if name.strip()]
    paths = tuple(Path(os.path.abspath(os.path.expanduser(name))) for name in value)
    if "SPARK_YARN_STAGING_DIR" in os.environ:  # spark-submit has put the driver in a container
        if absent := [str(path) for path in paths if not (path.exists() or _was_shipped(path))]:
            raise ContextError(
                f"extra_python_lib names {absent}, which stayed on the submitting machine. Give "
                "those files to spark-submit with --py-files, and leave extra_python_lib out."
            )
        paths = tuple(path for path in paths if path.exists())
    for path in paths:
        if not path.exists():
            raise ContextError(
                f"extra_python_lib names {path}, which does not exist. Check the path."
            )
        if not (path.is_dir() or path.suffix == ".py" or zipfile.is_zipfile(path)):
            raise ContextError(
                f"extra_python_lib takes .py files, .zip files and folders, and {path} is none of "
                "those. Pass the folder that holds your modules."
            )
    return paths


def _was_shipped(path: Path) -> bool:
    """Returns whether spark-submit's --py-files has shipped an archive or module of this name."""
    is_archive = path.stem in {Path(entry).stem for entry in sys.path}
    return is_archive or PathFinder.find_spec(path.stem) is not None


def lay_out(paths: Iterable[Path], folder: Path) -> None:
    """Copies or unpacks `paths` into `folder`, so that `folder` can go on `sys.path`.

    A folder with an `__init__.py` is copied as a package. The contents of any other folder, and of
    an archive, become top-level modules.
    """
    folder.mkdir(exist_ok=True)
    for path in paths:
        if path.is_dir():
            target = folder / path.name if (path / "__init__.py").exists() else folder
            shutil.copytree(path, target, ignore=_IGNORED, dirs_exist_ok=True)
        elif path.suffix == ".py":
            shutil.copy(path, folder)
        else:
            shutil.unpack_archive(path, folder, "zip")


def archive(paths: Iterable[Path], folder: Path) -> str:
    """Writes `paths` into one uniquely named zip file in `folder`, and returns its path."""
    with tempfile.TemporaryDirectory() as staging:
        lay_out(paths, Path(staging))
        return shutil.make_archive(str(folder / f"orca-{uuid.uuid4().hex}"), "zip", staging)

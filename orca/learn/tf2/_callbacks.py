"""Prepares Keras callbacks on the driver, which is where the paths of those that write lead."""

import copy
import os
from typing import Any

from learn.errors import ArgumentError
from learn.tf2 import callbacks
from orca.data import storage
from orca.learn._output_folder import check_folder
from orca.learn.tf2.callbacks import MLflowCallback


def anchored(given: Any) -> tuple[Any, ...]:
    """The workers' callbacks, with copies that hold absolute paths in place of those that write."""
    return tuple(_anchored(each) for each in _listed(given) if each not in loggers(given))


def loggers(given: Any) -> list[MLflowCallback]:
    """Those that stay on the driver."""
    return [each for each in _listed(given) if isinstance(each, MLflowCallback)]


def remember_bests(given: Any, bests: list[Any]) -> None:
    """So that a ModelCheckpoint which is passed again keeps its best file, as in Keras."""
    checkpoints = (c for c in _listed(given) if callbacks.is_a(c, "ModelCheckpoint"))
    for checkpoint, best in zip(checkpoints, bests, strict=False):
        checkpoint.best = best


def _anchored(callback: Any) -> Any:
    if not callbacks.is_a(callback, "Callback"):
        raise ArgumentError(f"callbacks= takes a list of Keras callbacks, and has {callback!r}.")
    if callbacks.is_a(callback, "BackupAndRestore") or getattr(
        callback, "load_weights_on_restart", False
    ):
        raise ArgumentError(
            f"This {type(callback).__name__} would restore each worker from its own disk. Give "
            "the estimator a model_dir=, and call fit with resume=True."
        )
    if (attribute := callbacks.path_attribute(callback)) is None:
        return callback
    callback = copy.copy(callback)
    given = getattr(callback, attribute)
    storage.resolve(given)
    try:
        start, rest = callbacks.split_path(callback, os.fspath(given).rstrip("/") or "/")
    except ValueError as error:
        raise ArgumentError(f"Keras cannot format {given}: {error}. Double the brace.") from None
    folder = storage.resolve(start or ".")
    check_folder(folder)
    start = str(folder / "")
    if callbacks.is_a(callback, "ModelCheckpoint"):
        start = start.replace("{", "{{").replace("}", "}}")
    setattr(callback, attribute, start + rest)
    if callbacks.is_a(callback, "CSVLogger") and callback.append:
        callback.append_header = not ((log := storage.entry(folder / rest)) and log.size)
    return callback


def _listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]

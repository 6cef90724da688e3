"""Checks the user's Keras callbacks on the driver, and prepares them for the workers."""

import copy
import os
from typing import Any

from learn.errors import ArgumentError
from learn.tf2 import callbacks
from learn.tf2.adapters.library import is_a
from orca.data import storage
from orca.learn._output_folder import check_folder
from orca.learn.tf2.callbacks import MLflowCallback


def for_workers(user_callbacks: Any) -> tuple[Any, ...]:
    """Returns the callbacks to send to the workers.

    A callback that writes files is replaced by a copy with an absolute path. The driver writes
    those files, so a relative path refers to the driver's working directory.
    """
    return tuple(
        _prepare(each)
        for each in _as_list(user_callbacks)
        if each not in mlflow_callbacks(user_callbacks)
    )


def mlflow_callbacks(user_callbacks: Any) -> list[MLflowCallback]:
    """Returns the MLflow callbacks, which stay on the driver."""
    return [each for each in _as_list(user_callbacks) if isinstance(each, MLflowCallback)]


def set_checkpoint_bests(user_callbacks: Any, bests: list[Any]) -> None:
    """Copies the best values from the workers to the user's ModelCheckpoints.

    A ModelCheckpoint that is passed to a later fit then keeps its best file, as it does in Keras.
    """
    checkpoints = (c for c in _as_list(user_callbacks) if is_a(c, "ModelCheckpoint"))
    for checkpoint, best in zip(checkpoints, bests, strict=False):
        checkpoint.best = best


def _prepare(callback: Any) -> Any:
    """Checks one callback. If it writes files, returns a copy whose path is absolute."""
    if not is_a(callback, "Callback"):
        raise ArgumentError(f"callbacks= takes a list of Keras callbacks, not {callback!r}.")
    if is_a(callback, "BackupAndRestore") or getattr(callback, "load_weights_on_restart", False):
        raise ArgumentError(
            f"This {type(callback).__name__} would restore each worker from its own disk. Give "
            "the estimator a model_dir=, and call fit with resume=True."
        )
    if (attribute := callbacks.path_attribute(callback)) is None:
        return callback
    callback = copy.copy(callback)
    path = getattr(callback, attribute)
    storage.resolve(path)
    try:
        prefix, rest = callbacks.split_path(callback, os.fspath(path).rstrip("/") or "/")
    except ValueError as error:
        raise ArgumentError(
            f"Keras cannot format {path}: {error}. Double any brace that belongs to the path, as "
            "in {{ or }}."
        ) from None
    folder = storage.resolve(prefix or ".")
    check_folder(folder)
    prefix = str(folder / "")
    if is_a(callback, "ModelCheckpoint"):  # Keras formats this path, so escape braces.
        prefix = prefix.replace("{", "{{").replace("}", "}}")
    setattr(callback, attribute, prefix + rest)
    if is_a(callback, "CSVLogger") and callback.append:
        callback.append_header = not ((log := storage.entry(folder / rest)) and log.size)
    return callback


def _as_list(user_callbacks: Any) -> list[Any]:
    return (
        []
        if user_callbacks is None
        else list(user_callbacks)
        if isinstance(user_callbacks, list | tuple)
        else [user_callbacks]
    )

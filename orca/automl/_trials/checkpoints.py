"""Writes and reads the files in a trial's checkpoint folder."""

import hashlib
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from learn.errors import CheckpointError
from learn.preprocessing import saving
from learn.state.resume_point import ResumePoint
from learn.state.snapshot import Snapshot
from orca.learn._recovery import checkpoint_file
from orca.learn._spec import EstimatorSpec

# The trial continues from this file. It has the format of the checkpoints for `resume=True`.
_RESUME_FILE = "trial.ckpt"
# Under a user's own Tuner there is also this file, for an estimator's `load_checkpoint`.
MODEL_FILE = "model.ckpt"


def write(folder: str, snapshot: Snapshot, spec: EstimatorSpec, config: dict[str, Any]) -> None:
    """Saves the snapshot from the end of an epoch, with a hash of the trial's config."""
    # `order` normally identifies the batches of a snapshot within an epoch. A trial saves no such
    # snapshot, so the field is free to hold the hash.
    point = ResumePoint(start=snapshot, order=_config_hash(config))
    content = checkpoint_file.pack(
        point, spec.framework.state_format, None, _preprocessor_hash(spec)
    )
    Path(folder, _RESUME_FILE).write_bytes(content)


def read(folder: str, spec: EstimatorSpec) -> Snapshot:
    """Returns the snapshot as it was saved."""
    return _read_point(folder, spec).start


def read_for_config(folder: str, spec: EstimatorSpec, config: dict[str, Any]) -> Snapshot | None:
    """Returns the snapshot from which a trial with this config continues, if one was saved.

    If population-based training has changed the config, only the weights are kept, because the
    saved optimizer would bring back the old learning rate.
    """
    if not Path(folder, _RESUME_FILE).exists():
        return None
    point = _read_point(folder, spec)
    if point.order == _config_hash(config):
        return point.start
    return replace(point.start, state=spec.framework.weights_of(point.start).state)


def _read_point(folder: str, spec: EstimatorSpec) -> Any:
    file = Path(folder, _RESUME_FILE)
    saved = checkpoint_file.unpack(file.read_bytes(), str(file), spec.framework.state_format)
    if saved.preprocessor_hash != _preprocessor_hash(spec):
        raise CheckpointError(
            f"The trial in {folder} was trained with a preprocessor that had learnt other values. "
            "Restore the search with the same training rows and preprocessor, or start a new one."
        )
    return saved.point


def _preprocessor_hash(spec: EstimatorSpec) -> str | None:
    """Returns a hash of what the preprocessor has learnt. A function learns nothing."""
    return saving.digest(spec.fitted) if spec.fitted and spec.fitted.columns else None


def _config_hash(config: dict[str, Any]) -> str:
    return hashlib.sha256(repr(_canonical(config)).encode()).hexdigest()


def _canonical(value: Any) -> Any:
    """Returns a form of the value that is the same in every process, unlike its repr or pickle."""
    if isinstance(value, dict):
        return sorted((str(key), repr(_canonical(item))) for key, item in value.items())
    if isinstance(value, list | tuple):
        return list(map(_canonical, value))
    if isinstance(value, str | Real | None):
        return str(value)
    return getattr(value, "__qualname__", type(value).__qualname__)

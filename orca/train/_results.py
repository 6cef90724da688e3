"""What `run` returns, raises and passes to callbacks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from learn.errors import CheckpointError
from orca.train._checkpoint import Checkpoint


@dataclass(frozen=True)
class Report:
    """One call of `report`, as a callback on the driver gets it."""

    rank: int
    metrics: dict[str, Any]
    checkpoint: Checkpoint | None = None  # Only rank 0's reports can have one.


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outcome of `run`."""

    returns: list[Any]  # what the loop returned, by rank
    history: list[dict[str, Any]]  # the metrics of rank 0's reports
    checkpoint: Checkpoint | None  # the last that was reported, or else the one that the run got
    restarts: int
    seed: int


class ResultError(CheckpointError):
    """The loop has returned, but its checkpoint is not saved or is not this run's.

    `result` holds what `run` would have returned, so that no training is lost.
    """

    result: Result

"""What `run` returns, raises and passes to callbacks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from learn.errors import CheckpointError
from orca.train._checkpoint import Checkpoint


@dataclass(frozen=True)
class Report:
    """One call of `report`, as a callback on the driver gets it.

    Attributes:
        rank: The rank of the worker that reported.
        metrics: The reported metrics, as plain numbers, text and lists.
        checkpoint: The reported checkpoint, or None. Only the reports of rank 0 can have one.
    """

    rank: int
    metrics: dict[str, Any]
    checkpoint: Checkpoint | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outcome of `run`.

    Attributes:
        returns: What the loop returned on each worker, in rank order.
        history: The metrics of each report of rank 0 in this run.
        checkpoint: The last checkpoint that was reported, or else the one that the run started
            from.
        restarts: How many times the loop was started again after a lost worker.
        seed: The seed that decided the order of the rows.
    """

    returns: list[Any]
    history: list[dict[str, Any]]
    checkpoint: Checkpoint | None
    restarts: int
    seed: int


class ResultError(CheckpointError):
    """The loop has returned, but its checkpoint is not saved or is not this run's.

    Attributes:
        result: What `run` would have returned, so that no training is lost.
    """

    result: Result

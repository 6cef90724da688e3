"""What the driver knows of a search: how each trial has fared, and the best epoch of all."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from learn.errors import DataError
from learn.state.snapshot import Snapshot
from orca.automl._objective import Goal
from orca.learn._reporting.redaction import redacted
from ray_context.errors import WorkerError

_COLUMNS = ("best_epoch", "epochs", "restarts", "seconds", "error")
_LOG = logging.getLogger("orca")


@dataclass
class Record:
    number: int  # in the order of sampling, which settles ties whatever the timing
    config: dict[str, Any]
    status: str = "stopped"  # until it has ended in another way
    score: float = math.nan
    best_epoch: int | None = None
    epochs: int = 0
    restarts: int = 0
    seconds: float = 0.0
    error: str | None = None
    trace: str = ""
    cause: BaseException | None = None


@dataclass(frozen=True)
class Best:
    score: float
    number: int
    config: dict[str, Any]
    snapshot: Snapshot


class TrialResults:
    def __init__(self, goal: Goal) -> None:
        self.goal = goal
        self.records: dict[str, Record] = {}
        self.best: Best | None = None
        self.is_interrupted = False

    def enter(self, trial_id: str, number: int, config: dict[str, Any]) -> Record:
        return self.records.setdefault(trial_id, Record(number, dict(config)))

    def note_epoch(self, trial_id: str, result: dict[str, Any]) -> None:
        record, score = self.records[trial_id], result[self.goal.name]
        record.epochs, record.seconds = int(result["epoch"]), result["time_total_s"]
        record.restarts += int(result.get("restarts", 0))
        if self.goal.is_reached(score, record.epochs):
            record.status = "completed"

    def note_saved(
        self, trial_id: str, result: dict[str, Any], load: Callable[[], Snapshot]
    ) -> None:
        """A score counts only now, so that the table never has one whose weights are gone."""
        record, score = self.records[trial_id], result.get(self.goal.name, math.nan)
        if self._would_be_best(score, record.number):
            self.best = Best(score, record.number, dict(result["config"]), load())
        if self.goal.is_better(score, record.score):
            record.score, record.best_epoch = score, int(result["epoch"])
            record.config = dict(result["config"])

    def note_failure(
        self, trial_id: str, summary: str, trace: str, cause: BaseException | None
    ) -> None:
        record = self.records[trial_id]
        record.status, record.error, record.trace, record.cause = "failed", summary, trace, cause
        _LOG.warning("Trial %s failed, with %s. %s", trial_id, redacted(record.config), summary)

    def note_end(self, trial_id: str) -> None:
        if (record := self.records[trial_id]).status != "failed":
            told = f"{self.goal.name}={record.score:.6g} after {record.epochs} epoch(s)"
            config = redacted(record.config)
            _LOG.info("Trial %s %s: %s, with %s.", trial_id, record.status, told, config)

    def _would_be_best(self, score: float, number: int) -> bool:
        if self.best is not None and score == self.best.score:
            return number < self.best.number
        return self.goal.is_better(score, self.best.score if self.best else math.nan)

    def check(self) -> None:
        """Raises if every trial has failed, or none has a score."""
        records = list(self.records.values())
        if {record.status for record in records} == {"failed"}:
            raise WorkerError(
                f"All {len(records)} trial(s) failed, and results() has each one's error. The "
                f"first, with {redacted(records[0].config)}, failed so:\n\n{records[0].trace}"
            ) from records[0].cause
        if self.best is None and self.is_interrupted:
            raise DataError("The search was interrupted before it had a score. Run a new one.")
        if self.best is None:
            raise DataError(
                f"No trial has a score: {self.goal.name} was NaN in every epoch. Try lower "
                "learning rates, and check that the metric is defined for these labels."
            )

    def table(self) -> pd.DataFrame:
        rows = [
            {"trial_id": trial_id, "status": record.status, self.goal.name: record.score}
            | {name: getattr(record, name) for name in _COLUMNS}
            | _flat("config", record.config)
            for trial_id, record in sorted(self.records.items(), key=lambda item: item[1].number)
        ]
        if not rows:
            return pd.DataFrame(columns=["trial_id", "status", self.goal.name, *_COLUMNS])
        table = pd.DataFrame(rows).astype({"best_epoch": "Int64"})
        ascending = self.goal.mode == "min"
        return table.sort_values(
            self.goal.name, ascending=ascending, kind="stable", ignore_index=True
        )


def _flat(prefix: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {prefix: value}
    return {k: v for key, item in value.items() for k, v in _flat(f"{prefix}/{key}", item).items()}

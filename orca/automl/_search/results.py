"""Records the outcome of each trial on the driver, and keeps the weights of the best epoch."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from learn.errors import DataError
from learn.state.snapshot import Snapshot
from orca.automl._objective import Objective
from orca.learn._reporting.redaction import redacted
from orca.learn._reporting.results_frame import ResultsFrame
from ray_context.errors import WorkerError
from ray_context.tracebacks import ErrorText

# The fields of a TrialRecord that become columns of the table, after its status and score.
_COLUMNS = ("best_epoch", "epochs", "restarts", "seconds", "error")
_LOG = logging.getLogger("orca")


@dataclass
class TrialRecord:
    """One trial's row in the table of results."""

    # The trial's position in the order of sampling. It breaks ties independently of timing.
    number: int
    config: dict[str, Any]
    status: str = "stopped"  # It changes when the trial completes or fails.
    score: float = math.nan  # The best score of any epoch.
    best_epoch: int | None = None
    epochs: int = 0
    restarts: int = 0
    seconds: float = 0.0
    error: str | None = None
    frames: str = ""  # Where the error was raised.
    cause: BaseException | None = None


@dataclass(frozen=True)
class BestEpoch:
    """The epoch with the best score among all trials."""

    score: float
    trial_number: int
    config: dict[str, Any]
    snapshot: Snapshot


class TrialResults:
    """The results of one search so far. `result` arguments are the dicts that trials report."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.records: dict[str, TrialRecord] = {}  # The keys are Tune's trial ids.
        self.best: BestEpoch | None = None
        self.is_interrupted = False

    def add_trial(self, trial_id: str, number: int, config: dict[str, Any]) -> TrialRecord:
        """Returns the trial's record, and creates it if the trial is new."""
        return self.records.setdefault(trial_id, TrialRecord(number, dict(config)))

    def record_epoch(self, trial_id: str, result: dict[str, Any]) -> None:
        record, score = self.records[trial_id], result[self.objective.name]
        record.epochs, record.seconds = int(result["epoch"]), result["time_total_s"]
        record.restarts += int(result.get("restarts", 0))
        if self.objective.completes_trial(score, record.epochs):
            record.status = "completed"

    def record_checkpoint(
        self, trial_id: str, result: dict[str, Any], load_snapshot: Callable[[], Snapshot]
    ) -> None:
        """Records an epoch's score once its checkpoint exists, so every score has its weights."""
        record, score = self.records[trial_id], result.get(self.objective.name, math.nan)
        if self._is_new_best(score, record.number):
            self.best = BestEpoch(score, record.number, dict(result["config"]), load_snapshot())
        if self.objective.is_better(score, record.score):
            record.score, record.best_epoch = score, int(result["epoch"])
            record.config = dict(result["config"])  # Population-based training changes it.

    def record_failure(self, trial_id: str, text: ErrorText, cause: BaseException | None) -> None:
        """Records and logs a trial's error. The same frames are logged only once."""
        record, frames = self.records[trial_id], text.details()
        is_repeat = any(other.frames == frames for other in self.records.values())
        record.status, record.error = "failed", text.summary
        record.frames, record.cause = frames, cause
        shown = text.summary if is_repeat else f"{text.summary}\n{frames}"
        _LOG.warning("Trial %s with %s failed. %s", trial_id, redacted(record.config), shown)

    def log_completion(self, trial_id: str) -> None:
        if (record := self.records[trial_id]).status != "failed":
            outcome = f"{self.objective.name}={record.score:.6g} after {record.epochs} epoch(s)"
            config = redacted(record.config)
            _LOG.info(
                "Trial %s %s with %s. Its config is %s.", trial_id, record.status, outcome, config
            )

    def raise_if_unsuccessful(self) -> None:
        """Raises if every trial has failed, or if no trial has a score."""
        records = list(self.records.values())
        if {record.status for record in records} == {"failed"}:
            first = records[0]
            raise WorkerError(
                f"All {len(records)} trial(s) failed. Call results() to see the error of each. The "
                f"first had the config {redacted(first.config)}.\n{first.error}\n{first.frames}"
            ) from first.cause
        if self.best is None and self.is_interrupted:
            raise DataError(
                "The search was interrupted before any trial had a score. Create a new "
                "AutoEstimator and search again."
            )
        if self.best is None:
            raise DataError(
                f"No trial has a score, because {self.objective.name} was NaN in every epoch. Try "
                "lower learning rates, and check that the metric is defined for these labels."
            )

    def table(self) -> pd.DataFrame:
        """Returns a row for each trial, sorted from the best score to the worst."""
        metric = self.objective.column
        rows = [
            {"trial_id": trial_id, "status": record.status, metric: record.score}
            | {name: getattr(record, name) for name in _COLUMNS}
            | _flatten("config", record.config)
            for trial_id, record in sorted(self.records.items(), key=lambda item: item[1].number)
        ]
        if not rows:
            return pd.DataFrame(columns=["trial_id", "status", metric, *_COLUMNS])
        table = pd.DataFrame(rows).astype({"best_epoch": "Int64"})
        ascending = self.objective.mode == "min"
        table = table.sort_values(metric, ascending=ascending, kind="stable", ignore_index=True)
        return ResultsFrame.of(table, {self.objective.name: metric})

    def _is_new_best(self, score: float, number: int) -> bool:
        if self.best is not None and score == self.best.score:
            return number < self.best.trial_number
        return self.objective.is_better(score, self.best.score if self.best else math.nan)


def _flatten(prefix: str, value: Any) -> dict[str, Any]:
    """Flattens nested dicts into keys such as "config/net/width"."""
    if not isinstance(value, dict):
        return {prefix: value}
    columns: dict[str, Any] = {}
    for key, item in value.items():
        columns |= _flatten(f"{prefix}/{key}", item)
    return columns

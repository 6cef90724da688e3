"""Works out from rank 0's reports how far a call has come, its speed, and the time left."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from learn import metric_names
from learn.distributed.channel import Progress
from orca.learn._reporting.screens import Status


class ProgressEstimate:
    """Estimates speed and time left. Uses worker timestamps, because reports arrive in bursts."""

    def __init__(self, label: str) -> None:
        self.has_reports = False  # whether the current workers have reported anything
        self._label = label
        self._last_report: Progress | None = None
        self._last_training_report: Progress | None = None
        self._first_report_of_pass: Progress | None = None  # of this pass over the data
        # The position and the time from which the time left is extrapolated.
        self._origin: tuple[float, float] | None = None
        self._epochs_of_earlier_calls = 0
        # Reports and history may number epochs differently, since Keras counts from 1 in each call.
        self._last_ended_epoch = 0
        self._last_epoch_steps: int | None = None  # stands in for a source without a length
        self._is_between_epochs = False
        self._scores: dict[str, float] = {}  # of the last epoch, over all workers
        self._speed: str | None = None
        self._fraction: float | None = None
        self._seconds_left: float | None = None

    def restart(self) -> None:
        """Forgets the timestamps, since new workers have another clock and may repeat steps."""
        self._last_report = self._origin = self._seconds_left = None
        self.has_reports = False

    def update(self, progress: Progress) -> None:
        if not progress.step:  # Such a report only shows that the worker is alive.
            return
        previous, self._last_report = self._last_report, progress
        self.has_reports, self._is_between_epochs = True, False
        first = self._first_report_of_pass
        if previous is None or progress.epoch != previous.epoch or progress.step <= previous.step:
            self._first_report_of_pass = progress
        elif first is not None and (seconds := progress.sent - first.sent) > 0:
            if progress.rows is None:
                self._speed = f"{(progress.step - first.step) / seconds:,.1f} steps/s"
            else:
                self._speed = _format_rate((progress.rows - (first.rows or 0)) / seconds)
        if progress.epoch is not None:
            if self._last_training_report is None:
                self._epochs_of_earlier_calls = progress.epoch - 1
            self._last_training_report = progress
        if progress.epoch is not None or self._last_training_report is None:
            self._move_bar(progress)  # The validation within a fit does not move it.

    def end_epoch(self, stats: Mapping[str, Any]) -> None:
        # An epoch of unknown length may be over before its first report is due.
        report = self._last_training_report or Progress(epoch=int(stats["epoch"]))
        self._last_ended_epoch = max(report.epoch or 0, self._last_ended_epoch + 1)
        self._last_training_report = replace(report, epoch=self._last_ended_epoch)
        if self._last_ended_epoch == report.epochs:
            self._seconds_left = None
        named = metric_names.of_fit(stats).by_name()
        self._scores = {name: named[name] for name in metric_names.scores_among(named)}
        self._last_epoch_steps = int(stats.get("batch_count", 0)) or None
        self._is_between_epochs = True
        if "rows_per_second" in stats:
            self._speed = _format_rate(stats["rows_per_second"])

    def set_scores(self, scores: dict[str, float]) -> None:
        """Takes the metrics of a user's own loop, which may never report a step."""
        self._scores, self.has_reports = scores, True

    def epoch_summary(self) -> Status:
        """Returns the log line for the epoch that has just ended."""
        status = self.status(is_over=True)
        return replace(status, facts=(*status.facts, *self._time_left("of training left")))

    def status(self, *, is_over: bool = False) -> Status:
        """Returns what the bar shows now.

        Args:
            is_over: Leaves out the step and the running loss, which covers only rank 0's rows.
        """
        report, stage, scores = self._last_report, self._label, self._scores
        if (training := self._last_training_report) is not None:
            stage = f"epoch {training.epoch}" + (f"/{training.epochs}" if training.epochs else "")
        facts = [self._speed] if self._speed else []
        if report is not None and not is_over:
            facts += self._time_left()
            if not self._is_between_epochs:
                is_validating = training is not None and report.epoch is None
                if report.loss is not None and not is_validating:
                    # The running loss takes the place of the last epoch's training loss.
                    stale = "train_loss" if "train_loss" in scores else "loss"
                    scores = {"loss": report.loss} | {k: v for k, v in scores.items() if k != stale}
                steps = f"step {report.step:,}" + (f"/{report.steps:,}" if report.steps else "")
                facts.append(f"validation {steps}" if is_validating else steps)
        facts += (f"{k}={v}" if isinstance(v, int) else f"{k}={v:.4g}" for k, v in scores.items())
        return Status(stage, self._fraction, tuple(facts))

    def _time_left(self, words: str = "left") -> list[str]:
        seconds = self._seconds_left
        return [f"{format_duration(seconds)} {words}"] if seconds and seconds >= 1 else []

    def _move_bar(self, progress: Progress) -> None:
        """Updates the finished fraction and the time left.

        A position is measured in passes over the training data. The time per pass includes the
        validation between two passes, and so the time left does too.
        """
        steps = progress.steps or self._last_epoch_steps
        position, end = min(progress.step / steps, 1.0) if steps else 0.0, 1
        if progress.epoch is not None and progress.epochs is not None:
            position += progress.epoch - 1 - self._epochs_of_earlier_calls
            end = max(progress.epochs, progress.epoch) - self._epochs_of_earlier_calls
        elif progress is self._first_report_of_pass:
            # Without a known number of epochs, the bar covers one pass and then starts again.
            self._origin = self._seconds_left = None
        if not (steps or position):
            return
        self._fraction = position / end
        self._origin = first_position, first_time = self._origin or (position, progress.sent)
        if position > first_position:
            seconds = progress.sent - first_time
            self._seconds_left = (end - position) * seconds / (position - first_position)


def format_duration(seconds: float) -> str:
    return tqdm.format_interval(round(seconds))


def _format_rate(rows_per_second: float) -> str:
    return f"{rows_per_second:,.{0 if rows_per_second >= 10 else 1}f} rows/s"

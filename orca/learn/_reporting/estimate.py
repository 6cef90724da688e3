"""From rank 0's reports, how far a call has come, how fast it goes and how long it has left."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from learn.distributed.channel import Progress
from orca.learn._reporting.history import scores_among
from orca.learn._reporting.screens import Status


class ProgressEstimate:
    """It goes by the worker's clock, since reports may arrive in bunches."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._latest: Progress | None = None
        self._training: Progress | None = None  # the latest that has an epoch
        self._pass: Progress | None = None  # the first of this pass over the data
        self._origin: tuple[float, float] | None = None  # a position, and its time
        self._epochs_before = 0  # of earlier calls
        self._ended = 0  # the number of the last epoch that has, which Keras counts for each call
        self._steps: int | None = None  # of the last epoch, for a source without a length
        self._speed: str | None = None
        self._scores: dict[str, float] = {}  # of the last epoch, over all workers
        self._has_reported = self._is_epoch_over = False
        self._fraction: float | None = None
        self._left: float | None = None

    @property
    def is_running(self) -> bool:
        return self._has_reported

    def restart(self) -> None:
        """New workers have another clock, and may repeat some steps."""
        self._latest = self._origin = self._left = None
        self._has_reported = False

    def note(self, progress: Progress) -> None:
        if not progress.step:  # only a sign of life
            return
        last, self._latest = self._latest, progress
        self._has_reported, self._is_epoch_over = True, False
        if last is None or progress.epoch != last.epoch or progress.step <= last.step:
            self._pass = progress
        elif self._pass is not None and (seconds := progress.sent - self._pass.sent) > 0:
            if progress.rows is None:
                self._speed = f"{(progress.step - self._pass.step) / seconds:,.1f} steps/s"
            else:
                self._speed = _rows_a_second((progress.rows - (self._pass.rows or 0)) / seconds)
        if progress.epoch is not None:
            if self._training is None:
                self._epochs_before = progress.epoch - 1
            self._training = progress
        if progress.epoch is not None or self._training is None:
            self._advance(progress)

    def end_epoch(self, stats: Mapping[str, Any]) -> None:
        # An epoch of unknown length may be over before a report is due.
        known = self._training or Progress(epoch=int(stats["epoch"]))
        self._ended = max(known.epoch or 0, self._ended + 1)
        self._training = replace(known, epoch=self._ended)
        if self._ended == known.epochs:
            self._left = None
        self._scores = {name: stats[name] for name in scores_among(stats)}
        self._steps, self._is_epoch_over = int(stats.get("batch_count", 0)) or None, True
        if "rows_per_second" in stats:
            self._speed = _rows_a_second(stats["rows_per_second"])

    def report(self, scores: dict[str, float]) -> None:
        """From a user's own loop, which may read no data set and so tell of no steps."""
        self._scores, self._has_reported = scores, True

    def summary(self) -> Status:
        """Of the epoch that has just ended."""
        status = self.status(is_over=True)
        return replace(status, facts=(*status.facts, *self._time_left()))

    def status(self, *, is_over: bool = False) -> Status:
        """A running loss is that of rank 0's rows, so it is left out once the call is over."""
        latest, stage, scores = self._latest, self._label, self._scores
        if (training := self._training) is not None:
            stage = f"epoch {training.epoch}" + (f"/{training.epochs}" if training.epochs else "")
        facts = [self._speed] if self._speed else []
        if latest is not None and not is_over:
            facts += self._time_left()
            if not self._is_epoch_over:
                is_validating = training is not None and latest.epoch is None
                if latest.loss is not None and not is_validating:
                    own = "train_loss" if "train_loss" in scores else "loss"
                    scores = {"loss": latest.loss} | {k: v for k, v in scores.items() if k != own}
                steps = f"step {latest.step:,}" + (f"/{latest.steps:,}" if latest.steps else "")
                facts.append(f"validation {steps}" if is_validating else steps)
        facts += (f"{k}={v}" if isinstance(v, int) else f"{k}={v:.4g}" for k, v in scores.items())
        return Status(stage, self._fraction, tuple(facts))

    def _time_left(self) -> list[str]:
        return [f"{clock(left)} left"] if (left := self._left) and left >= 1 else []

    def _advance(self, progress: Progress) -> None:
        """Positions are in passes over the data. So the time left includes that of validation."""
        steps = progress.steps or self._steps
        position, end = min(progress.step / steps, 1.0) if steps else 0.0, 1
        if progress.epoch is not None and progress.epochs is not None:
            position += progress.epoch - 1 - self._epochs_before
            end = max(progress.epochs, progress.epoch) - self._epochs_before
        elif progress is self._pass:  # with no known number of epochs, the bar is of one pass
            self._origin = self._left = None
        if not (steps or position):
            return
        self._fraction = position / end
        self._origin = first, then = self._origin or (position, progress.sent)
        if position > first:
            self._left = (end - position) * (progress.sent - then) / (position - first)


def clock(seconds: float) -> str:
    return tqdm.format_interval(round(seconds))


def _rows_a_second(rate: float) -> str:
    return f"{rate:,.{0 if rate >= 10 else 1}f} rows/s"

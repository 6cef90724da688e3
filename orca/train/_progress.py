"""Shows the progress and the metrics of a user's loop."""

from __future__ import annotations

import logging
from typing import Any

from learn.distributed.channel import Progress
from orca.learn._reporting.progress import Display
from orca.learn._reporting.screens import Status


class LoopDisplay(Display):
    """The estimators' progress display, with the metrics that the loop reports.

    A loop may report at every step, so where there is no live bar, only the last report of each
    epoch is printed.
    """

    def __init__(self, *, bar: bool) -> None:
        super().__init__("run", bar=bar, log_level=logging.WARNING)
        self._furthest_epoch = 0  # of any data set
        self._unlogged_report: Status | None = None

    def on_progress(self, progress: Progress) -> None:
        if (progress.epoch or 0) > self._furthest_epoch:
            self._furthest_epoch = progress.epoch or 0
            self._log_last_report()
        super().on_progress(progress)

    def on_metrics(self, metrics: dict[str, Any]) -> None:
        numbers = {str(k): v for k, v in metrics.items() if isinstance(v, int | float)}
        self.estimate.set_scores(numbers)
        self._unlogged_report = self.estimate.status(is_over=True)

    def close(self, failure: str | None = None) -> None:
        self._log_last_report()
        super().close(failure)

    def _log_last_report(self) -> None:
        if self._unlogged_report is not None:
            self.log_line(self._unlogged_report)
            self._unlogged_report = None

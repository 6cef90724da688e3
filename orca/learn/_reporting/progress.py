"""Shows a call's progress on the driver, as one live bar or as a log line for each epoch."""

from __future__ import annotations

import contextvars
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from learn.distributed.channel import Progress
from orca.learn._reporting.conversion import ConversionProgress
from orca.learn._reporting.estimate import ProgressEstimate, format_duration
from orca.learn._reporting.listener import FitListener
from orca.learn._reporting.screens import Screen, Status, screen_for

_FRAME_SECONDS = 0.25
# How long to wait for the frame that is being drawn, which may itself wait for Ray or Spark.
_LAST_FRAME_SECONDS = 3.0

_LOG = logging.getLogger("orca")


class Display(FitListener):
    """Shows rank 0's progress, over all attempts at one call.

    A background thread draws the bar. A report therefore costs only a little arithmetic, and the
    bar's clock keeps running while the caller waits for Spark or for workers. Errors in drawing are
    ignored, because a bar must never fail a call.
    """

    def __init__(self, label: str, *, bar: bool | None, log_level: int) -> None:
        """With `bar=None` only a notebook gets a bar. A `log_level` up to INFO logs each epoch."""
        self.estimate = ProgressEstimate(label)
        self._label = label
        self._wants_bar = bar
        self._logs_epochs = log_level <= logging.INFO
        self._start_time = time.monotonic()
        self._status_source: Callable[[], Status] | None = None
        self._screen: Screen | None = None
        self._closed = threading.Event()

    def on_start(self) -> None:
        self._start_time = time.monotonic()
        self._screen = screen_for(self._wants_bar)
        if self._screen is None:
            return
        with suppress(Exception):
            self._screen.draw(self._status())
        # The copied context tells a notebook's kernel which cell the thread writes to.
        self._drawing_thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._keep_drawing, self._screen),
            name="orca-bar",
            daemon=True,
        )
        self._drawing_thread.start()

    def on_progress(self, progress: Progress) -> None:
        self.estimate.update(progress)

    def on_epoch_end(self, stats: Mapping[str, Any]) -> None:
        self.estimate.end_epoch(stats)
        self.log_line(self.estimate.epoch_summary())

    def on_restart(self) -> None:
        self.estimate.restart()

    def on_end(self) -> None:
        self.close()

    def on_error(self, error: BaseException) -> None:
        if not isinstance(error, KeyboardInterrupt):
            self.close("failed")
            return
        # IPython shows these lines for the stop button, in place of pages of our frames and Ray's.
        lines = [f"KeyboardInterrupt: {self._label} was stopped."]
        vars(error)["_render_traceback_"] = lines.copy
        self.close("interrupted")

    def follow(self, status_source: Callable[[], Status] | None) -> None:
        """Makes the bar show what this function returns. None returns to the workers' reports."""
        self._status_source = status_source

    @contextmanager
    def converting(self, role: str) -> Iterator[None]:
        """Makes the bar show the conversion of rows that the body runs."""
        if self._screen is not None:
            with suppress(Exception):
                self.follow(ConversionProgress(role).status)
        try:
            yield
        finally:
            self.follow(None)

    def log_line(self, line: Status) -> None:
        """Logs a line, or prints it to stderr if neither a log handler nor a bar shows it."""
        if self._logs_epochs:
            _LOG.info("%s", line)
            if _LOG.isEnabledFor(logging.INFO) and _LOG.hasHandlers():
                return
        is_muted = _LOG.level > logging.INFO or _LOG.manager.disable >= logging.INFO
        is_wanted = self._wants_bar or (self._logs_epochs and not is_muted)
        if is_wanted and self._screen is None and sys.stderr is not None:
            with suppress(OSError, ValueError):  # stderr may be a closed pipe or file
                tqdm.write(str(line), sys.stderr)

    def close(self, failure: str | None = None) -> None:
        """Draws the bar's last frame. `failure` is "failed" or "interrupted", if the call was."""
        if self._screen is None or self._closed.is_set():
            return
        self._closed.set()
        self._drawing_thread.join(_LAST_FRAME_SECONDS)
        with suppress(Exception):
            self._screen.close(self._last_status(failure))

    def _status(self) -> Status:
        if (source := self._status_source) is not None:
            return source()
        if self.estimate.has_reports:
            return self.estimate.status()
        return Status("starting", facts=(format_duration(time.monotonic() - self._start_time),))

    def _last_status(self, failure: str | None) -> Status:
        source = self._status_source
        status = source() if source else self.estimate.status(is_over=True)
        seconds = time.monotonic() - self._start_time
        duration = f"{seconds:.1f} s" if seconds < 60 else format_duration(seconds)
        ending = f"{failure} after {duration}" if failure else f"took {duration}"
        fraction = (status.fraction or 0.0) if failure else 1.0
        return replace(status, fraction=fraction, facts=(*status.facts, ending))

    def _keep_drawing(self, screen: Screen) -> None:
        drawn = None
        while not self._closed.wait(_FRAME_SECONDS):
            with suppress(Exception):  # If Spark or Ray fails, the call itself reports it.
                if (status := self._status()) != drawn and not self._closed.is_set():
                    screen.draw(drawn := status)

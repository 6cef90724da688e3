"""What the driver shows of a call: one live bar or a line an epoch, and callbacks' notices."""

from __future__ import annotations

import contextvars
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

from tqdm import tqdm

from learn.distributed.channel import Notice, Progress
from learn.state.snapshot import Snapshot
from orca.learn._reporting.conversion import Conversion
from orca.learn._reporting.estimate import ProgressEstimate, clock
from orca.learn._reporting.screens import Screen, Status, screen_for

_LOG = logging.getLogger("orca")
_FRAME_SECONDS = 0.25
_LAST_FRAME_SECONDS = 3.0  # one may be waiting for Ray or Spark

Listeners = Mapping[str, Callable[[Any], None]]  # by a Notice's key


class Display:
    """Shows rank 0's progress, over all attempts at one call.

    A thread of its own draws the bar, so a report costs only a little arithmetic, and the clock
    runs while the caller waits for Spark or for workers. `bar=None` has one only in a notebook.
    """

    def __init__(
        self, label: str, *, bar: bool | None, log_level: int, listeners: Listeners | None = None
    ) -> None:
        self._label, self._listeners = label, listeners or {}
        self._is_asked_for, self._logs = bool(bar), log_level <= logging.INFO
        self._course, self._began = ProgressEstimate(label), time.monotonic()
        self._epochs = 0  # of the history, those that are shown
        self._followed: Callable[[], Status] | None = None
        self._closed = threading.Event()
        self._screen = screen_for(bar)
        if self._screen is not None:
            with suppress(Exception):  # here and below: a bar is not worth the training
                self._screen.draw(self._status())
            # The context tells a notebook's kernel which cell this thread writes to.
            run, work = contextvars.copy_context().run, (self._keep_drawing, self._screen)
            self._drawer = threading.Thread(target=run, args=work, name="orca-bar", daemon=True)
            self._drawer.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            # What IPython shows for the stop button, in place of pages of our frames and Ray's.
            lines = [f"KeyboardInterrupt: {self._label} was stopped."]
            vars(error)["_render_traceback_"] = lines.copy
            self.close("interrupted")
        else:
            self.close(None if error is None else "failed")

    def follow(self, status: Callable[[], Status] | None) -> None:
        """Has the bar's thread ask `status`, in place of showing the workers' reports."""
        self._followed = status

    @contextmanager
    def converting(self, role: str | None) -> Iterator[None]:
        if self._screen is not None:
            with suppress(Exception):
                self.follow(Conversion(role).status)
        try:
            yield
        finally:
            self.follow(None)

    def show(self, progress: Progress) -> None:
        self._course.note(progress)

    def deliver(self, notice: Notice) -> None:
        if notice.key in self._listeners:
            self._listeners[notice.key](notice.content)

    def restart(self) -> None:
        self._course.restart()

    def goes_on_from(self, snapshot: Snapshot) -> None:
        self._epochs = len(snapshot.history)

    def reached(self, snapshot: Snapshot) -> None:
        for stats in snapshot.history[self._epochs :]:
            self._course.end_epoch(stats)
            self._tell(self._course.summary())
        self._epochs = len(snapshot.history)

    def close(self, mishap: str | None = None) -> None:
        if self._screen is None or self._closed.is_set():
            return
        self._closed.set()
        self._drawer.join(_LAST_FRAME_SECONDS)
        with suppress(Exception):
            self._screen.close(self._last_status(mishap))

    def _last_status(self, mishap: str | None) -> Status:
        last = self._followed() if self._followed else self._course.status(is_over=True)
        seconds = time.monotonic() - self._began
        took = f"{seconds:.1f} s" if seconds < 60 else clock(seconds)
        took = f"{mishap} after {took}" if mishap else f"took {took}"
        fraction = (last.fraction or 0.0) if mishap else 1.0
        return replace(last, fraction=fraction, facts=(*last.facts, took))

    def _tell(self, line: Status) -> None:
        """To the logger if the program listens to it. Else to stderr, unless a bar says it."""
        if self._logs:
            _LOG.info("%s", line)
            if _LOG.isEnabledFor(logging.INFO) and _LOG.hasHandlers():
                return
        is_muted = _LOG.level > logging.INFO or _LOG.manager.disable >= logging.INFO
        is_wanted = self._is_asked_for or (self._logs and not is_muted)
        if is_wanted and self._screen is None and sys.stderr is not None:
            with suppress(OSError, ValueError):  # a closed pipe or file
                tqdm.write(str(line), sys.stderr)

    def _status(self) -> Status:
        if (followed := self._followed) is not None:
            return followed()
        if self._course.is_running:
            return self._course.status()
        return Status("starting", facts=(clock(time.monotonic() - self._began),))

    def _keep_drawing(self, screen: Screen) -> None:
        shown = None
        while not self._closed.wait(_FRAME_SECONDS):
            with suppress(Exception):  # what fails in Spark or Ray is the call's to report
                if (status := self._status()) != shown and not self._closed.is_set():
                    screen.draw(shown := status)

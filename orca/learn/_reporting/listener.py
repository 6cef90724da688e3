"""The events of a fit on the driver, and the interface for hearing them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from types import TracebackType
from typing import Any, Self

from learn.distributed.channel import File, Notice, Progress
from learn.state.resume_point import ResumePoint
from learn.state.snapshot import Snapshot
from orca.learn._converted_data import ConvertedData


class FitListener:
    """Hears the events of a fit on the driver. Override the hooks that you need.

    The hooks run on the thread that called fit, in this order:

        on_data_checked
        on_start
          on_attempt_start
            on_progress, on_file, on_notice
            on_snapshot, on_resume_point, on_epoch_end
          on_restart, and then the next on_attempt_start
        on_end or on_error

    Any hook may set `should_stop`. The workers then stop after their current step, and fit returns
    the epochs that have finished. `evaluate` and `predict` send the events that apply to them.

    As a context manager, a listener calls its own `on_start`, and then `on_end` or `on_error`.
    """

    should_stop = False

    def on_data_checked(self, train: ConvertedData, validation: ConvertedData | None) -> None:
        """The arguments and the columns have passed their checks, and nothing has started yet."""

    def on_start(self) -> None:
        """The call starts. This is the place to open files and connections."""

    def on_attempt_start(self, snapshot: Snapshot) -> None:
        """The workers are ready, and continue training from this snapshot."""

    def on_progress(self, progress: Progress) -> None:
        """Rank 0 has reported its progress, as it does a few times a second."""

    def on_file(self, file: File) -> None:
        """A callback on a worker has sent a file for the driver to write."""

    def on_notice(self, notice: Notice) -> None:
        """A callback on a worker has sent a message to its original on the driver."""

    def on_snapshot(self, snapshot: Snapshot) -> None:
        """Rank 0 has sent a snapshot: after an epoch, within one, or at the end of the call."""

    def on_resume_point(self, point: ResumePoint) -> None:
        """The call can now be continued from a later point."""

    def on_epoch_end(self, stats: Mapping[str, Any]) -> None:
        """An epoch has ended with these statistics. Each is reported once, despite restarts."""

    def on_restart(self) -> None:
        """A worker or a node was lost, and new workers are about to start."""

    def on_end(self) -> None:
        """The call has succeeded, and the estimator holds its result."""

    def on_error(self, error: BaseException) -> None:
        """The call has failed, or was interrupted or stopped."""

    def __enter__(self) -> Self:
        self.on_start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is None:
            self.on_end()
        else:
            self.on_error(error)


class ContextListener(FitListener):
    """Keeps a context manager open for the length of a call, such as a logger's open run.

    The context manager provides a function, which a subclass calls for the events that it handles.
    """

    def __init__(self, context: AbstractContextManager[Callable[[Any], None]]) -> None:
        self._context = context

    def on_start(self) -> None:
        self.handler = self._context.__enter__()

    def on_end(self) -> None:
        self._context.__exit__(None, None, None)

    def on_error(self, error: BaseException) -> None:
        self._context.__exit__(type(error), error, error.__traceback__)


class FitStoppedError(Exception):
    """Ends the workers' call after a listener has set `should_stop`. It never leaves fit."""


class ListenerGroup:
    """Passes each event of one call to its listeners, in their order.

    As a context manager it starts the listeners in reverse order, so that the one that ends last
    starts first. Every listener that has started also ends, even if another one fails to.
    """

    def __init__(self, *listeners: FitListener) -> None:
        self._listeners = listeners
        self._started: list[FitListener] = []
        self._reported_epochs = 0  # the length of the history that on_epoch_end has covered

    @property
    def should_stop(self) -> bool:
        return any(listener.should_stop for listener in self._listeners)

    def dispatch(self, rank: int, message: object) -> None:
        """Turns a message from a worker into events. Raises FitStoppedError to stop the workers."""
        for listener in self._listeners:
            if isinstance(message, Progress) and rank == 0:
                listener.on_progress(message)
            elif isinstance(message, File):
                listener.on_file(message)
            elif isinstance(message, Notice):
                listener.on_notice(message)
            elif isinstance(message, Snapshot):
                listener.on_snapshot(message)
        if isinstance(message, Snapshot):
            self._report_new_epochs(message)
        if self.should_stop:
            raise FitStoppedError

    def on_data_checked(self, train: ConvertedData, validation: ConvertedData | None) -> None:
        for listener in self._listeners:
            listener.on_data_checked(train, validation)

    def on_attempt_start(self, snapshot: Snapshot) -> None:
        self._reported_epochs = len(snapshot.history)
        for listener in self._listeners:
            listener.on_attempt_start(snapshot)

    def on_resume_point(self, point: ResumePoint) -> None:
        for listener in self._listeners:
            listener.on_resume_point(point)

    def on_restart(self) -> None:
        for listener in self._listeners:
            listener.on_restart()

    def __enter__(self) -> Self:
        try:
            for listener in reversed(self._listeners):
                listener.on_start()
                self._started.append(listener)
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        with ExitStack() as stack:
            for listener in self._started:
                stack.callback(listener.__exit__, kind, error, trace)

    def _report_new_epochs(self, snapshot: Snapshot) -> None:
        new_epochs = snapshot.history[self._reported_epochs :]
        self._reported_epochs = len(snapshot.history)
        for stats in new_epochs:
            for listener in self._listeners:
                listener.on_epoch_end(stats)

"""What the driver keeps and shows of a run's reports, over all its attempts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from learn.distributed.channel import Progress
from learn.errors import CheckpointError
from learn.own_loop.contents import Contents
from learn.own_loop.link import Reported
from orca.learn._reporting.progress import Display
from orca.learn._reporting.screens import Status
from orca.train import _identity
from orca.train._checkpoint import Checkpoint
from orca.train._saving import CheckpointWriter


@dataclass(frozen=True)
class Report:
    """One call of `report`, as a callback on the driver gets it."""

    rank: int
    metrics: dict[str, Any]
    checkpoint: Checkpoint | None = None  # only ever rank 0's


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `run` gives."""

    returns: list[Any]  # what the loop returned, by rank
    history: list[dict[str, Any]]  # the metrics of rank 0's reports
    checkpoint: Checkpoint | None  # the last, or else that from which the run began
    restarts: int
    seed: int


class ResultError(CheckpointError):
    """The loop has returned, but its checkpoint is not saved or is not this run's.

    `result` holds what `run` would have given, so that no training is lost.
    """

    result: Result


class Bar(Display):
    """A loop may report at every step, so a log gets only the last report of each epoch."""

    _furthest = 0  # epoch, of any data set
    _untold: Status | None = None

    def on_progress(self, progress: Progress) -> None:
        if (progress.epoch or 0) > self._furthest:
            self._furthest = progress.epoch or 0
            self._tell_last_report()
        super().on_progress(progress)

    def show_metrics(self, metrics: dict[str, Any]) -> None:
        self.estimate.set_scores(
            {str(k): v for k, v in metrics.items() if isinstance(v, int | float)}
        )
        self._untold = self.estimate.status(is_over=True)

    def close(self, failure: str | None = None) -> None:
        self._tell_last_report()
        super().close(failure)

    def _tell_last_report(self) -> None:
        if self._untold is not None:
            self.log_line(self._untold)
            self._untold = None


class Record:
    """Holds a run's history and its latest checkpoint. `code` is a hash of the loop's code."""

    def __init__(
        self,
        start: Contents | None,
        callbacks: Sequence[Callable[[Report], object]],
        writer: CheckpointWriter | None,
        code: str = "",
    ) -> None:
        self.latest = start
        self._callbacks, self._writer, self._code = callbacks, writer, code
        self._identity: _identity.Identity = {}
        self._has_datasets = False
        self._history: list[dict[str, Any]] = []
        self._settled = 0  # the reports up to the latest checkpoint
        self._restarts = 0
        self._has_own, self._has_ignored = False, False

    def begin(self, settings: _identity.Identity, rows: _identity.Identity) -> None:
        """Starts an attempt, unless the latest checkpoint was made with other settings or rows."""
        self._identity, self._has_datasets = settings | rows, bool(rows)
        if self.latest is not None and self.latest.identity is not None:
            check = _identity.check_restartable if self._restarts else _identity.check_resumable
            check(self.latest.identity, self._identity)

    def rewind(self) -> None:
        """Forgets what the next attempt will report again."""
        self._restarts += 1
        del self._history[self._settled :]

    def receive(self, bar: Bar, rank: int, message: Any) -> None:
        if isinstance(message, Progress) and rank == 0:
            bar.on_progress(message)
        if not isinstance(message, Reported):
            return
        self._has_ignored |= message.checkpoint_ignored
        if rank == 0 and message.metrics:
            self._history.append(dict(message.metrics))
            bar.show_metrics(message.metrics)
        checkpoint = None
        if message.contents is not None:
            if not (self._doubt() and self._repeats_latest(message.contents)):
                self._keep(message.contents, finished=False)
                self._has_own = True
            self._settled, checkpoint = len(self._history), self._checkpoint()
        elif self._writer is not None:
            self._writer.retry()
        for callback in self._callbacks:
            callback(Report(rank, message.metrics, checkpoint))

    def result(self, returns: list[Any], seed: int) -> Result:
        """Ends a run whose loop has returned, and marks its checkpoint as finished."""
        problem = self._why_checkpoint_is_not_ours()
        is_continued = self.latest is not None and self.latest.identity is not None
        if problem is None and self.latest is not None and is_continued:
            if self.latest.code == self._code:
                self._keep(self.latest, finished=True)
            elif self._writer is not None:  # Other code, such as an evaluation, finishes no run.
                self._writer.write(self.latest)
        result = Result(
            returns=returns,
            history=self._history,
            checkpoint=self._checkpoint(),
            restarts=self._restarts,
            seed=seed,
        )
        if self._writer is not None and self._writer.failure is not None:
            problem = (
                f"The loop has returned, but its last checkpoint is not saved. "
                f"{self._writer.failure} To save it elsewhere, catch orca.train.ResultError and "
                "call error.result.checkpoint.save(path)."
            )
        if problem is not None:
            error = ResultError(problem)
            error.result = result
            raise error
        return result

    def give_up(self, error: BaseException) -> None:
        """Ends a run that has failed. A checkpoint that cannot be saved goes with the error."""
        if self._writer is None:
            return
        self._writer.flush()
        if self._writer.failure is not None:
            vars(error)["checkpoint"] = self._checkpoint()
            error.add_note(
                f"The last checkpoint is not saved. {self._writer.failure} To save it elsewhere, "
                "catch this error and call error.checkpoint.save(path)."
            )

    def _keep(self, contents: Contents, *, finished: bool) -> None:
        self.latest = replace(contents, identity=self._identity, code=self._code, finished=finished)
        if self._writer is not None:
            self._writer.write(self.latest)

    def _checkpoint(self) -> Checkpoint | None:
        return None if self.latest is None else Checkpoint(self.latest)

    def _why_checkpoint_is_not_ours(self) -> str | None:
        if self._has_own:
            return None
        if self._has_ignored:
            return (
                "No checkpoint was kept, because only rank 0's count and it reported none. Pass "
                "checkpoint= to report where world_rank() is 0. What the loop returned is in this "
                "error's result.returns."
            )
        if (doubt := self._doubt()) is None:
            return None
        return (
            "The loop was resumed from the checkpoint of a finished run, and reported no new one. "
            f"That run's model is not handed back as this one's, because {doubt}. "
            f"{_identity.START_ANEW}"
        )

    def _doubt(self) -> str | None:
        """Says why the latest checkpoint, if it is a finished run's, may not be this run's."""
        if self.latest is None or not self.latest.finished:
            return None
        if not self._has_datasets:
            return "without datasets= its rows may differ"
        return None if self.latest.code == self._code else "its code differs"

    def _repeats_latest(self, new: Contents) -> bool:
        """Whether the loop has read no further in its data sets, or has left its state as it is."""
        old = self.latest or Contents()
        if self._has_datasets and (new.epochs, new.steps) == (old.epochs, old.steps):
            return True
        return old.values.items() <= new.values.items() and old.files.items() <= new.files.items()

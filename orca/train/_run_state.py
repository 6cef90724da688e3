"""The driver's record of one call of `run`: its history, its checkpoint and its identity."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from learn.errors import CheckpointError, DataError
from learn.own_loop.checkpoint import CheckpointData
from learn.own_loop.reader import DatasetFeed
from learn.own_loop.session import ReportMessage
from orca.learn._recovery.digest import digest
from orca.learn._recovery.identity import changed_parts, config_settings
from orca.train._checkpoint import Checkpoint
from orca.train._checkpoint_writer import CheckpointWriter
from orca.train._results import Report, Result, ResultError

_HOW_TO_START_ANEW = (
    "To train from the start, leave out resume_from_checkpoint=. To start a new run from the "
    "checkpoint's state, pass its to_dict(), or the folder that its as_directory() gives."
)


class RunState:
    """Collects the workers' reports over all attempts, and is the only holder of the checkpoint.

    As with an estimator, a run is identified by hashes of its seed, its config and its rows, and a
    checkpoint continues only the run that made it. Checkpoints store those hashes by name, so
    changing either would make every saved run look like another.

    Args:
        checkpoint: The checkpoint from which the run starts.
        fn: The loop. Its code is hashed too, to tell whether a finished run is still up to date.
    """

    def __init__(
        self,
        checkpoint: CheckpointData | None,
        *,
        fn: Callable[..., Any],
        config: Mapping[str, Any],
        seed: int,
        callbacks: Sequence[Callable[[Report], object]],
        writer: CheckpointWriter | None,
    ) -> None:
        self.checkpoint = checkpoint
        self._seed, self._callbacks, self._writer = seed, callbacks, writer
        settings = {"the seed": seed} | config_settings(config)
        self._settings_hashes = {name: digest(value) for name, value in settings.items()}
        self._rows_hashes: dict[str, str] = {}
        self._code_hash = digest(fn)
        self._history: list[dict[str, Any]] = []
        self._checkpointed_reports = 0  # the length of the history at the latest checkpoint
        self._restarts = 0
        self._has_new_checkpoint = False
        self._has_ignored_checkpoint = False  # whether a rank other than 0 has reported one

    def begin_attempt(self, datasets: Sequence[DatasetFeed]) -> None:
        """Raises if the checkpoint was made with other settings or rows than this attempt has."""
        # The rows' order is left out, since it matters only to an epoch that was interrupted.
        self._rows_hashes = {
            f"the rows of datasets[{dataset.name!r}]": digest(dataset.stats.unordered_hash)
            for dataset in datasets
        }
        if self.checkpoint is None or self.checkpoint.identity is None:
            return
        changed = ", ".join(changed_parts(self.checkpoint.identity, self._identity))
        if changed and self._restarts:
            raise DataError(
                f"After a lost node, {changed} were made again and came out differently, so the "
                "loop cannot continue from its checkpoint. The DataFrame's source has changed, "
                "or it uses random functions. Write it to storage, and train on what you read "
                f"back. {_HOW_TO_START_ANEW}"
            )
        if changed:
            raise CheckpointError(
                "The checkpoint to resume from belongs to another run, which differs in "
                f"{changed}. {_HOW_TO_START_ANEW}"
            )

    def on_restart(self) -> None:
        """Drops the reports since the checkpoint, which the next attempt will make again."""
        self._restarts += 1
        del self._history[self._checkpointed_reports :]

    def on_report(self, rank: int, report: ReportMessage) -> None:
        """Records a worker's report, saves its checkpoint, and calls the user's callbacks."""
        self._has_ignored_checkpoint |= report.checkpoint_ignored
        if rank == 0 and report.metrics:
            self._history.append(dict(report.metrics))
        checkpoint = None
        if report.checkpoint is not None:
            # A finished run that may be another's does not become ours by being reported again.
            if not (self._why_finished_run_may_differ() and self._is_repeat(report.checkpoint)):
                self._store(report.checkpoint, finished=False)
                self._has_new_checkpoint = True
            self._checkpointed_reports, checkpoint = len(self._history), self._public_checkpoint()
        elif self._writer is not None:
            self._writer.retry()
        for callback in self._callbacks:
            callback(Report(rank, report.metrics, checkpoint))

    def finish(self, returns: list[Any]) -> Result:
        """Ends a run whose loop has returned, and marks its checkpoint as finished."""
        problem, checkpoint = self._why_checkpoint_is_not_ours(), self.checkpoint
        if problem is None and checkpoint is not None and checkpoint.identity is not None:
            if checkpoint.code == self._code_hash:
                self._store(checkpoint, finished=True)
            elif self._writer is not None:  # Other code, such as an evaluation, finishes no run.
                self._writer.write(checkpoint)
        result = Result(
            returns=returns,
            history=self._history,
            checkpoint=self._public_checkpoint(),
            restarts=self._restarts,
            seed=self._seed,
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

    def fail(self, error: BaseException) -> None:
        """Ends a run that has failed. If its checkpoint cannot be saved, the error carries it."""
        if self._writer is None:
            return
        self._writer.flush()
        if self._writer.failure is not None:
            vars(error)["checkpoint"] = self._public_checkpoint()
            error.add_note(
                f"The last checkpoint is not saved. {self._writer.failure} To save it elsewhere, "
                "catch this error and call error.checkpoint.save(path)."
            )

    @property
    def _identity(self) -> dict[str, str]:
        return self._settings_hashes | self._rows_hashes

    def _store(self, checkpoint: CheckpointData, *, finished: bool) -> None:
        self.checkpoint = replace(
            checkpoint, identity=self._identity, code=self._code_hash, finished=finished
        )
        if self._writer is not None:
            self._writer.write(self.checkpoint)

    def _public_checkpoint(self) -> Checkpoint | None:
        return None if self.checkpoint is None else Checkpoint(self.checkpoint)

    def _why_checkpoint_is_not_ours(self) -> str | None:
        """Returns an error message if the checkpoint must not be passed off as this run's."""
        if self._has_new_checkpoint:
            return None
        if self._has_ignored_checkpoint:
            return (
                "No checkpoint was kept, because only the checkpoints of rank 0 are kept, and it "
                "reported none. Pass checkpoint= to report on the worker whose world_rank() is "
                "0. What the loop returned is in this error's result.returns."
            )
        if (reason := self._why_finished_run_may_differ()) is None:
            return None
        return (
            "The loop was resumed from the checkpoint of a finished run, and reported no new "
            f"one. That run's model is not returned as the result of this run, because {reason}. "
            f"{_HOW_TO_START_ANEW}"
        )

    def _why_finished_run_may_differ(self) -> str | None:
        """Returns a reason if the checkpoint is of a finished run that may not be this one."""
        if self.checkpoint is None or not self.checkpoint.finished:
            return None
        if not self._rows_hashes:
            return "without datasets= its rows may differ"
        return None if self.checkpoint.code == self._code_hash else "its code differs"

    def _is_repeat(self, new: CheckpointData) -> bool:
        """Returns whether the loop has read no further, or has left all of its state as it was."""
        old = self.checkpoint or CheckpointData()
        if self._rows_hashes and _epochs_and_steps(new) == _epochs_and_steps(old):
            return True
        return old.values.items() <= new.values.items() and old.files.items() <= new.files.items()


def _epochs_and_steps(checkpoint: CheckpointData) -> dict[str, tuple[int, int]]:
    return {name: (saved.epoch, saved.step) for name, saved in checkpoint.positions.items()}

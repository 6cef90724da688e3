"""One attempt at a user's loop, as one worker holds it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from learn.distributed.worker_info import WorkerInfo
from learn.errors import ArgumentError
from learn.own_loop.contents import Contents
from learn.own_loop.epoch_counter import EpochCounter
from learn.own_loop.link import Link, Reported, leave_if_asked
from learn.own_loop.position import Position
from learn.own_loop.reader import Reader, Source


@dataclass(frozen=True, kw_only=True)
class Job:
    backend: str
    seed: int
    sources: Sequence[Source] = ()


class Session:
    def __init__(
        self, job: Job, worker_info: WorkerInfo, link: Link, start: Contents | None
    ) -> None:
        self.backend, self.worker_info = job.backend, worker_info
        self._seed, self._link, self._start = job.seed, link, start
        self._start_is_unread = start is not None
        before = start or Contents()
        self._epoch_counter = EpochCounter(before)
        peers: list[Position] = []
        self.readers = {
            source.name: Reader(
                source,
                link,
                worker_info,
                Position(
                    source.name, before.mark(source.name), peers, is_saved=worker_info.rank == 0
                ),
                seed=job.seed,
                workers_before=before.workers,
            )
            for source in job.sources
        }

    def start(self) -> Contents | None:
        self._start_is_unread = False
        return self._start

    def check_start_was_read(self) -> None:
        """Only rank 0 must read the checkpoint, since it may broadcast the state to the others."""
        if self._start_is_unread and self.worker_info.rank == 0:
            raise ArgumentError(
                "The loop was started from a checkpoint and has not read it, so its model has "
                "missed the training that came before. Call train.get_checkpoint() at the start "
                "of the loop, and restore the model and the optimizer from it."
            )

    def report(self, metrics: Any, checkpoint: Callable[[], Contents] | None) -> None:
        """Waits for no peer. Only rank 0 pays for making its checkpoint."""
        leave_if_asked(self._link)
        if not isinstance(metrics, Mapping):
            raise ArgumentError(f"report takes a dict, such as {{'loss': 0.1}}, not {metrics!r}.")
        plain = {name: _plain(name, value) for name, value in metrics.items()}
        if checkpoint is None or self.worker_info.rank:
            self._link.send(Reported(plain, checkpoint_ignored=checkpoint is not None))
            return
        self.check_start_was_read()
        marks = {name: reader.position.save() for name, reader in self.readers.items()}
        contents = replace(
            checkpoint().with_marks(marks), seed=self._seed, workers=self.worker_info.size
        )
        if not any(reader.position.has_chosen_epoch for reader in self.readers.values()):
            self._epoch_counter.check(contents)
        self._link.send(Reported(plain, contents))
        # So that it outlives this worker, and a slow driver lets none pile up here.
        self._link.flush()


def _plain(name: Any, value: Any) -> Any:
    """A copy that holds no tensor, and so no graph, and that the driver needs no framework for."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "numpy"):
        return _plain(name, value.numpy())
    if isinstance(value, Mapping):
        return {key: _plain(name, member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(name, member) for member in value]
    if value is None or isinstance(value, int | float | str | bytes):
        return value
    raise ArgumentError(
        f"The metric {name!r} holds a {type(value).__name__}. Report numbers, text, arrays or "
        "tensors, and put anything else in checkpoint= or in what the loop returns."
    )

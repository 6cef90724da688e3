"""A pass over the data, with every worker at the same step. Evaluating is one such pass."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from learn.data.batches import BatchSource, Share
from learn.data.plan import derive_seed
from learn.distributed.channel import Progress, ProgressThrottle
from learn.errors import DataError
from learn.seeding import seeded_python
from learn.tf2.callbacks import Callbacks
from learn.tf2.metrics.collection import Logs
from learn.tf2.steps import Kind

if TYPE_CHECKING:
    from learn.tf2.runner import TFRunner


@dataclass(frozen=True, kw_only=True)
class Options:
    callbacks: tuple[Any, ...] = ()
    verbose: int = 0
    epochs: range = range(1)  # as the callbacks number them
    steps: int | None = None
    validation_steps: int | None = None
    validation_freq: int | Collection[int] = 1
    class_weight: Mapping[int, float] | None = None
    data_config: Any = None

    def validates_after(self, epoch: int) -> bool:
        every = self.validation_freq
        return (epoch + 1) % every == 0 if isinstance(every, int) else epoch + 1 in every


@dataclass
class Tally:
    """One worker's tally of a pass over the data."""

    began: float = field(default_factory=time.perf_counter)
    waited: float = 0.0
    steps: int = 0
    rows: int = 0
    inherited_rows: int = 0  # of those, what workers that are gone had counted
    last_rows: int = 0
    last_logs: Logs = field(default_factory=dict)

    def timing(self, shares: Iterator[Share[Any]]) -> Iterator[Share[Any]]:
        asked = time.perf_counter()
        for share in shares:
            self.waited += time.perf_counter() - asked
            yield share
            asked = time.perf_counter()

    def to_plain(self) -> dict[str, Any]:
        logs = {name: np.asarray(value) for name, value in self.last_logs.items()}
        return vars(self) | {"began": self.began - time.perf_counter(), "last_logs": logs}

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> Tally:
        return Tally(**plain | {"began": plain["began"] + time.perf_counter()})

    @staticmethod
    def inherited(earlier: list[Tally], steps: int) -> Tally:
        rows = sum(tally.rows for tally in earlier)
        return Tally(
            began=min([time.perf_counter(), *(tally.began for tally in earlier)]),
            waited=max((tally.waited for tally in earlier), default=0.0),
            steps=steps,
            rows=rows,
            inherited_rows=rows,
        )


class Loop:
    """One call of evaluate, and what fit shares with it."""

    def __init__(self, runner: TFRunner, options: Options, steps: int | None) -> None:
        self._runner, self._options, self._model = runner, options, runner.model
        self._callbacks = Callbacks(
            runner.strategy.adopt(options.callbacks),
            runner.model,
            runner.worker_info.rank,
            runner.channel,
            verbose=options.verbose,
            epochs=options.epochs.stop,
            steps=steps,
        )
        self._hooks, self._pace = self._callbacks.keras, ProgressThrottle()
        self._interrupted = self._has_checked_weights = False

    def evaluate(self, source: BatchSource[Any]) -> Logs:
        with closing(self._callbacks), seeded_python(self._own_seed()):
            logs = self._validate(source)
            self._runner.check_weights()
            self._callbacks.send_files()
        return logs

    def _validate(self, source: BatchSource[Any]) -> Logs:
        self._hooks.on_test_begin()
        self._model.reset_metrics()
        tally = Tally()
        # Where each worker reads batches of its own, they may differ in number.
        steps = source.steps if source.fits_any_size else None
        with self._runner.steps.scores.functions.evaluating(steps):
            for _ in self._take("test", source.epoch(0), tally):
                self._report(tally, source.steps, None)
                if self._interrupted:
                    break
            logs, _ = self._results(tally, "data to evaluate")
        self._hooks.on_test_end(logs)
        return logs

    def _take(self, kind: Kind, shares: Iterator[Share[Any]], tally: Tally) -> Iterator[None]:
        """Yields after each step."""
        for share in tally.timing(shares):
            data = self._data(kind, share)
            if not tally.steps:
                self._prepare(kind, data, self._own_seed())
            self._step(kind, data, share.rows, tally)
            if not self._has_checked_weights:  # so that the error need not wait for a long epoch
                self._has_checked_weights = True
                self._runner.check_weights()
            yield

    def _prepare(self, kind: Kind, data: Any, seed: int) -> None:
        self._runner.prepare(kind, data, seed)

    def _wants_stop(self) -> bool:
        return self._runner.channel.stop_requested()

    def _data(self, kind: Kind, share: Share[Any]) -> Any:
        if kind == "train" and self._options.class_weight:
            return self._runner.feeder.with_class_weights(share.batch, self._options.class_weight)
        return share.batch

    def _step(self, kind: Kind, data: Any, rows: int, tally: Tally) -> None:
        runner, watched = self._runner, self._callbacks.watch_steps
        if watched:
            getattr(self._hooks, f"on_{kind}_batch_begin")(tally.steps)
        logs, stop = runner.steps.run(kind, data, rows, self._wants_stop())
        runner.global_step += kind == "train"
        if not rows:  # a filler's are hidden from the callbacks
            logs = tally.last_logs or dict.fromkeys(logs, 0.0)
        if watched:
            getattr(self._hooks, f"on_{kind}_batch_end")(tally.steps, dict(logs))
        self._interrupted |= stop
        tally.steps += 1
        tally.rows += rows
        tally.last_rows, tally.last_logs = rows, logs

    def _results(self, tally: Tally, role: str) -> tuple[Logs, Logs]:
        """The logs and the statistics of all workers."""
        own = (tally.rows, time.perf_counter() - tally.began, tally.waited)
        rows, seconds, waits = zip(*self._runner.strategy.gather_objects(own), strict=True)
        if not sum(rows):
            raise DataError(f"The {role} is empty: the data creator gave no batch.")
        stats = {
            "num_samples": sum(rows),
            "batch_count": tally.steps,
            "seconds": max(seconds),
            "rows_per_second": sum(rows) / max(seconds),
            "data_wait_seconds": max(waits),
        }
        own_rows = tally.rows - tally.inherited_rows
        return self._runner.steps.scores.merged(tally.last_logs, tally.last_rows, own_rows), stats

    def _report(self, tally: Tally, steps: int | None, epoch: int | None) -> None:
        if not (self._pace.is_due() or tally.steps == steps):
            return
        self._runner.steps.scores.check()
        self._callbacks.send_files(between_steps=True)
        loss = tally.last_logs.get("loss")
        shown = float(loss) if getattr(loss, "ndim", None) == 0 else None  # type: ignore[arg-type]
        progress = Progress(
            epoch=epoch,
            epochs=self._options.epochs.stop,
            step=tally.steps,
            steps=steps,
            rows=tally.rows * self._runner.worker_info.size,
            loss=shown,
        )
        self._runner.channel.send(progress)

    def _own_seed(self) -> int:
        runner = self._runner
        return derive_seed(runner.seed, runner.epoch, runner.worker_info.rank)

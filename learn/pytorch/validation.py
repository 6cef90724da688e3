"""One pass of validation.

Each worker goes at its own pace and they meet at the end, unless a step needs the global batch.

before_val_epoch
  before_val_iter, on_val_forward, after_val_iter
after_val_epoch
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from learn.creators import create
from learn.data.batches import BatchSource, Share
from learn.distributed.global_batch import RowOrder
from learn.errors import DataError
from learn.metric_memory import MetricMemory
from learn.pytorch.data import devices
from learn.pytorch.data.sources import opaque_source
from learn.pytorch.distributed.exchange import vote
from learn.pytorch.metrics.collection import MetricSet
from learn.pytorch.metrics.meters import Meter, Stats
from learn.pytorch.passes import Batches, Pass, merged_reports

if TYPE_CHECKING:
    from learn.pytorch.loop import Loop


class Validation(Pass):
    def __init__(self, loop: Loop, source: BatchSource[Any], max_steps: int | None) -> None:
        steps = source.steps and min(source.steps, max_steps or source.steps)
        loop.runner._batch_norm.find_layers(loop.runner.models)
        is_global = loop.runner._needs_global_batch(training=False)
        order = RowOrder(interleaved=source.fits_any_size) if is_global else None
        super().__init__(loop, Meter(), steps, order)
        self._opaque = opaque_source(source)
        if self._opaque is not None:
            self._opaque.in_lockstep = is_global
        self._shares: Iterator[Share[Any]] = itertools.islice(source.epoch(0), max_steps)
        self._board = MetricSet(
            self._runner._metrics,
            *self._runner._scores,
            memory=MetricMemory(self._runner.size, steps),
            interleaved=source.fits_any_size,
        )
        self._is_operators = self._runner._overrides("validate")
        self._has_ended = False
        self._totals: dict[str, Any] | None = None

    def run(self) -> Stats:
        runner, operator = self._runner, self._runner.operator
        own: dict[str, Any] = {}
        with runner._mode(training=False), self.loop.timers("validation"), self._running():
            self._hooks.call("before_val_epoch", runner)
            if self._opaque is not None:
                # The workers compare their first batches, even if an operator never takes one.
                first = list(itertools.islice(self._shares, 1))
                self._shares = itertools.chain(first, self._shares)
            if operator is None:
                for _ in self:
                    self.forward()
                    self.score()
                results = self.totals()
            else:
                metrics = {name: _Accumulator(self, name) for name in runner._metrics}
                info = self.loop.options.info
                returned = create(operator.validate, val_iterator=self, info=info, metrics=metrics)
                rows, own = self._report_of("validate", returned)
                results = self.totals()
                # A metric that was fed is exact, and a mean of what the workers made of it is not.
                own = {k: v for k, v in own.items() if not (k in metrics and k in results)}
                results |= merged_reports(runner._strategy.gather((rows, own)))
            if self.loop.interrupted:
                return Stats({}, {})
            runner.metrics_stats = results
            self._hooks.call("after_val_epoch", runner)
        return Stats(results, self.meter.validation_stats() | own)

    def forward(self) -> None:
        with self.loop.timers("eval_fwd"):
            self._hooks.main.on_val_forward(self._runner)

    def score(self) -> None:
        """Counts the runner's loss, output and target."""
        runner, step = self._runner, self._runner._step
        if runner.loss is not None:
            self._check_weights_were_used()
            self.meter.add("val_loss", runner.loss, step.weight, step.is_sum)
        self.feed(runner.output, runner.target)

    def feed(self, output: Any, target: Any, only: str | None = None) -> None:
        if rows := self._runner._step.rows:
            if self._runner.device.type != "cpu":
                output, target = devices.moved((output, target), "cpu")
            self._board.update(output, target, rows, only, self._runner.batch_idx)

    def add(self, reported: dict[str, Any]) -> None:
        """What an operator says of this step's rows."""
        step = self._runner._step
        for name, value in reported.items():
            if name != "num_samples" and name not in self.meter.last:
                weight = (step.weight, step.is_sum) if name == "val_loss" else (step.rows,)
                self.meter.add(name, value, *weight)

    def totals(self) -> dict[str, Any]:
        """Over all workers' rows. The first call is a collective."""
        if self._totals is None:
            self.finish()
            self._totals = self._meet()
            self._given = dict(self._totals)
        return dict(self._totals)

    def result_of(self, metric: str) -> Any:
        """Over all rows once the pass has ended. Until then, over this worker's so far."""
        if self._has_ended and metric in (totals := self.totals()):
            return totals[metric]
        board = copy.deepcopy(self._board)
        return board.compute([board.state()])[metric]

    def _meet(self) -> dict[str, Any]:
        runner = self._runner
        if self._opaque is not None:
            self._opaque.compare()
        self._board.check_memory(runner._strategy.gather)
        own = self.meter, self._board.state(), runner._channel.stop_requested()
        meters, states, stops = zip(*runner._strategy.gather(own), strict=True)
        if any(stops):
            self.loop.interrupted = True
            return {}
        overall = Meter.merged(list(meters))
        if not overall.rows:
            cause = "validate took" if self._is_operators else "the data creator gave"
            raise DataError(f"The data to evaluate is empty: {cause} no batch.")
        scores = self._board.compute(list(states))
        if runner._overrides("validate", "validate_batch"):  # which may leave metrics unfed
            scores = {k: v for k, v in scores.items() if any(s[k] is not None for s in states)}
        return overall.validation_stats() | scores

    def _steps(self) -> Batches:
        runner, meter = self._runner, self.meter
        for runner.batch_idx, share in enumerate(self._shares):
            stops = runner._channel.stop_requested()
            if stops if self._order is None else any(vote(runner._strategy, False, stops, False)):
                break
            meter.step(share.rows)
            # An operator's own loop gets one filler rather than nothing, since it may divide.
            is_taken = share.rows or self._order or (self._is_operators and not runner.batch_idx)
            if is_taken and (yield from self._step(share)):
                break
            self._show_progress("val_loss", None)
        self._has_ended = True

    def _step(self, share: Share[Any]) -> Any:
        runner = self._runner
        runner.batch = self._begin_step(share)
        if share.rows:
            self._hooks.call("before_val_iter", runner)
        with runner._working_on(runner._step):
            leaves = yield runner.batch
        if share.rows:
            self._hooks.call("after_val_iter", runner)
        return leaves


@dataclass(frozen=True)
class _Accumulator:
    """One of the `metrics` that an operator's `validate` is given."""

    _validation: Validation
    _name: str

    def __call__(self, preds: Any, targets: Any) -> None:
        self._validation.feed(preds, targets, self._name)

    def compute(self) -> Any:
        return self._validation.result_of(self._name)

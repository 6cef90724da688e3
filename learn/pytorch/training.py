"""The one training loop.

before_run
  before_train_epoch
    (steps)
  on_lr_adjust
  (validation)
  after_train_epoch
after_run
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from learn.data.batches import BatchSource, Share
from learn.data.plan import derive_seed
from learn.errors import ArgumentError, DataError
from learn.finite import FiniteCheck
from learn.pytorch.callbacks import MainCallback
from learn.pytorch.distributed import replicas
from learn.pytorch.distributed.exchange import vote
from learn.pytorch.loop import Loop
from learn.pytorch.metrics.meters import Meter, Stats
from learn.pytorch.optim.finite import NonFiniteWeights
from learn.pytorch.optim.schedule import length_of
from learn.pytorch.options import Options
from learn.pytorch.passes import merged_reports
from learn.pytorch.saving.codec import CODEC
from learn.pytorch.saving.structure import Structure
from learn.pytorch.saving.worker_state import WorkerState, encode_stats
from learn.pytorch.seeding import reseed, seeded
from learn.pytorch.steps import Steps
from learn.pytorch.validation import Validation
from learn.state.resume_point import ResumePoint
from learn.state.snapshot import FitPosition, Snapshot
from learn.state.snapshotter import Snapshotter, position_of

if TYPE_CHECKING:
    from learn.pytorch.runner import TorchRunner


class Training(Loop):
    """One attempt at a call of fit."""

    def __init__(self, runner: TorchRunner, options: Options, resume_point: ResumePoint) -> None:
        super().__init__(runner, options)
        self._hooks = options.callbacks
        begun = FitPosition(first_epoch=runner.epochs, first_step=runner.global_step)
        gather, self._non_finite = runner._strategy.gather, NonFiniteWeights(runner)
        kept_step = (resume_point.latest or runner).global_step
        self.finite = FiniteCheck(
            self._non_finite.find, lambda: runner.global_step, gather, kept_step
        )
        self._structure = Structure(runner)
        self.snapshotter = Snapshotter(
            resume_point,
            runner._worker_info,
            runner._channel,
            gather,
            runner.snapshot,
            begun,
            self.finite,
            self._structure.check,
        )
        self.notebook = WorkerState(runner, self._hooks)
        steps = options.max_steps
        self._last_step = None if steps is None else self.snapshotter.position.first_step + steps

    def fit(self, train: BatchSource[Any], validation: BatchSource[Any] | None) -> list[Stats]:
        runner, options, snapshotter = self.runner, self.options, self.snapshotter
        mark, start = snapshotter.position, snapshotter.resume_point.start
        runner.epochs, runner.global_step, runner.stop = mark.first_epoch, mark.first_step, False
        runner.num_epochs = runner.epochs + options.epochs
        if options.max_steps is not None:
            # An operator's own loop may end an epoch after any step.
            least = 1 if runner._overrides("train_epoch") else train.steps or 1
            runner.num_epochs = runner.epochs + -(-options.max_steps // least)
        if any(scheduler.mode != "min" for scheduler in self._plateau_schedulers()):
            raise ArgumentError(
                "ReduceLROnPlateau is stepped on the loss, so its mode must be 'min'. To follow a "
                "metric, pass scheduler_step_freq='manual' and step it in after_train_epoch."
            )
        if (
            start
            and mark.finished
            and (mark.stopped or self._is_over(start.epoch, start.global_step))
        ):
            runner._restore(start)
            return []
        self._hooks.call("before_run", runner)
        self._structure.allow_parameters()
        self._structure.check()
        self.notebook.notice_before_run()
        self._non_finite.allow_present()
        if start is not None:
            self._restore(start)
        self._refuse_overrun(train)

        results: list[Stats] = []
        while not (self._is_over(runner.epochs, runner.global_step) or self.agree_to_end()):
            with seeded(derive_seed(runner._seed, runner.epochs, runner.rank)):
                stats = self._epoch(train, validation)
            results += [] if stats is None else [self._for_driver(stats)]
        if self._hooks.overrides("after_run"):
            self.notebook.recall.raise_if_needed_by("after_run")
        self._hooks.call("after_run", runner)
        if self._hooks.overrides("before_run", "after_run") or self.interrupted:
            snapshotter.publish_final(interrupted=self.interrupted)
        return results

    def is_last(self, steps: int) -> bool:
        return self._last_step is not None and steps >= self._last_step

    def agree_to_end(self, leaves: bool = False) -> bool:
        """Whether any worker ends the call, or `leaves` the epoch."""
        runner = self.runner
        runner.stop, interrupted, leaves = vote(
            runner._strategy, bool(runner.stop), runner._channel.stop_requested(), leaves
        )
        self.interrupted |= interrupted
        return runner.stop or self.interrupted or leaves

    def _refuse_overrun(self, train: BatchSource[Any]) -> None:
        runner, options = self.runner, self.options
        if runner.stop or self._is_over(runner.epochs, runner.global_step):
            return
        steps = None if self._last_step is None else self._last_step - runner.global_step
        left = replace(options, epochs=runner.num_epochs - runner.epochs, max_steps=steps)
        # The user's code may stop the fit in time, or step the schedulers in its own way.
        has_own_code = runner._overrides("train_epoch", "train_batch") or any(
            type(callback) is not MainCallback for callback in self._hooks
        )
        runner._schedule.refuse_overrun(length_of(left, train.steps), may_end_early=has_own_code)

    def _is_over(self, epochs: int, steps: int) -> bool:
        return epochs >= self.runner.num_epochs or self.is_last(steps)

    def _restore(self, snapshot: Snapshot) -> None:
        self.runner._restore(snapshot)
        self.runner.stop = position_of(snapshot).stopped
        self.notebook.restore(
            self.snapshotter.own_worker_state(snapshot),
            self.snapshotter.rank_dependent_hooks(snapshot),
        )

    def _epoch(self, train: BatchSource[Any], validation: BatchSource[Any] | None) -> Stats | None:
        """None if the driver interrupted it. Its steps are then kept, but it does not count."""
        runner, snapshotter = self.runner, self.snapshotter
        with runner._mode(training=True), self.timers("train_epoch"):
            self._hooks.call("before_train_epoch", runner)
            if self._hooks.overrides("before_epoch", "before_train_epoch"):
                self._structure.check()
                self.notebook.recall.record_hook("epoch")
            steps = Steps(self, train, *self._open(train))
            report = steps.run()
        self._structure.check()
        self.finite.raise_if_any_failed()  # before validation and the callbacks see the weights
        runner._updates.share_rows()
        share = (
            replicas.realign_buffers
            if runner._step_options.sync_batch_norm
            else replicas.share_buffers
        )
        share(runner._bare_models, runner._strategy)
        if self.interrupted:
            return None
        parameters = runner._parameters()
        own = steps.meter, report, replicas.checksums(parameters, runner._strategy), steps.most_rows
        meters, reports, sums, most_rows = zip(*runner._strategy.gather(own), strict=True)
        replicas.realign(parameters, sums, runner._strategy)
        overall = Meter.merged(list(meters))
        if not overall.rows:
            is_operators = runner._overrides("train_epoch")
            cause = "train_epoch trained on" if is_operators else "the data creator gave"
            raise DataError(f"The training data is empty: {cause} no batch.")
        parts = runner._step_options.accumulate_steps
        # The first test covers the steps before a restart, which most_rows does not.
        has_lone_rows = overall.rows <= overall.steps * runner.size * parts
        if overall.steps > 1 and has_lone_rows and max(most_rows) <= parts:
            runner._batch_norm.refuse_lone_values()
        if steps.adjusts_rates:
            runner._schedule.adjust("epoch", partial(self._hooks.main.on_lr_adjust, runner))

        totals = {"epoch": runner.epochs + 1} | overall.train_stats() | merged_reports(reports)
        stats = Stats(
            totals | {"restarts": snapshotter.restarts}, steps.meter.train_stats() | report[1]
        )
        checked = None if validation is None else Validation(self, validation, None).run()
        runner._updates.share_rows()
        runner.epochs += 1
        if not self.interrupted:  # or hooks would judge the model by a part of the validation data
            self._conclude(stats, checked)
        runner._record(stats.overall)
        if not self.interrupted:
            snapshotter.record_epoch_stats(encode_stats(stats))
            snapshotter.publish(self.notebook.between_epochs, stop=bool(runner.stop))
        return stats

    def _conclude(self, stats: Stats, checked: Stats | None) -> None:
        runner = self.runner
        if checked is not None:
            stats.overall.update(self._prefixed(checked.overall))
            stats.own.update(self._prefixed(checked.own))
        for scheduler in self._plateau_schedulers():
            if (loss := stats.overall.get("val_loss", stats.overall.get("train_loss"))) is None:
                raise ArgumentError(
                    "ReduceLROnPlateau is stepped on val_loss or train_loss, and the epoch has "
                    "neither. Return one, or pass scheduler_step_freq='manual'."
                )
            scheduler.step(loss)
        self._add_profile(stats)
        runner.epoch_stats = stats.overall
        with runner._mode(training=True):
            self._hooks.call("after_train_epoch", runner)

    def _prefixed(self, stats: dict[str, Any]) -> dict[str, Any]:
        def is_prefixed(name: str) -> bool:
            return name.startswith("val_") and name not in self.runner._metrics

        return {n if is_prefixed(n) else f"val_{n.lower()}": v for n, v in stats.items()}

    def _plateau_schedulers(self) -> list[ReduceLROnPlateau]:
        if self._hooks.overrides("on_lr_adjust") or self.runner._scheduler_step == "manual":
            return []
        return [s for s in self.runner.schedulers if isinstance(s, ReduceLROnPlateau)]

    def _open(self, source: BatchSource[Any]) -> tuple[Meter, Iterator[Share[Any]]]:
        """The epoch's tally so far, and the shares that are left."""
        runner, snapshotter = self.runner, self.snapshotter
        if (midway := snapshotter.take_midway()) is None:
            self.notebook.recall.raise_if_incomplete(epoch_has_begun=True)
            if (
                start := snapshotter.resume_point.start
            ) is not None and start.epoch == runner.epochs:
                self.notebook.refuse_lost_hooks(snapshotter.own_worker_state(start))
            return Meter(), source.epoch(runner.epochs)
        steps = position_of(midway).step
        _, shares = snapshotter.skip(source, runner.epochs, steps)
        self._restore(midway)
        self.notebook.recall.raise_if_incomplete()
        self.notebook.refuse_lost_hooks(snapshotter.own_worker_state(midway))
        if snapshotter.has_same_world_size(midway):
            self.notebook.restore_random(snapshotter.own_worker_state(midway))
        else:
            reseed(derive_seed(runner._seed, runner.epochs, runner.rank, steps))
        earlier = (
            CODEC.loads(notes["meter"]) for notes in snapshotter.inherited_worker_states(midway)
        )
        meters = [Meter(steps=steps, seconds=1e-9), *map(Meter.from_plain, earlier)]
        return Meter.merged(meters), shares

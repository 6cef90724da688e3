"""Keras's fit, with every worker at the same step.

It calls the model's own steps, and the callbacks in Keras's order. Keras's own `fit` would read
ahead on another thread, decide from local logs, and cannot end an epoch by a vote.

on_train_begin
  on_epoch_begin
    on_train_batch_begin, train_step, on_train_batch_end     logs of this worker's rows
    on_test_begin
      on_test_batch_begin, test_step, on_test_batch_end
    on_test_end                                              logs of all rows, from here on
  on_epoch_end
on_train_end
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from learn.data.batches import BatchSource, Share
from learn.data.plan import derive_seed
from learn.errors import ArgumentError
from learn.finite import FiniteCheck
from learn.seeding import seed_python, seeded_python
from learn.state.resume_point import ResumePoint
from learn.state.snapshot import EncodedWorkerState, FitPosition
from learn.state.snapshotter import Snapshotter, position_of
from learn.tf2.data.sources import reads_on, skip_passes
from learn.tf2.distributed import replicas
from learn.tf2.loop import Loop, Options, Tally
from learn.tf2.metrics.collection import Logs
from learn.tf2.optim.finite import NonFiniteWeights
from learn.tf2.saving.codec import CODEC
from learn.tf2.saving.worker_state import WorkerState
from learn.tf2.steps import Kind

if TYPE_CHECKING:
    from learn.tf2.runner import TFRunner

# In the last epoch's logs: each ModelCheckpoint's best value, for the driver's own callbacks.
BESTS = "orca.bests"


class Training(Loop):
    """One attempt at a call of fit."""

    def __init__(
        self, runner: TFRunner, options: Options, steps: int | None, resume_point: ResumePoint
    ) -> None:
        super().__init__(runner, options, steps)
        first = max(runner.epoch, options.epochs.start)
        begun = FitPosition(first_epoch=first, first_step=runner.global_step)
        gather, self._non_finite = runner.strategy.gather_objects, NonFiniteWeights(runner.model)
        kept_step = (resume_point.latest or runner).global_step
        self._finite = FiniteCheck(
            self._non_finite.find, lambda: runner.global_step, gather, kept_step
        )
        self._snapshotter = Snapshotter(
            resume_point,
            runner.worker_info,
            runner.channel,
            gather,
            runner.snapshot,
            begun,
            self._finite,
            self._check_restorable,
        )
        self._callbacks.save_only_if(self._finite.weights_are_finite)
        self._notebook = WorkerState(runner, self._callbacks)
        self._optimizer = runner.model.optimizer
        self._logs: Logs | None = None  # of the last epoch

    def fit(self, train: BatchSource[Any], validation: BatchSource[Any] | None) -> list[Logs]:
        """Gives each epoch's logs and statistics."""
        runner, model, snapshotter = self._runner, self._model, self._snapshotter
        mark, start = snapshotter.position, snapshotter.resume_point.start
        runner.epoch, runner.global_step = mark.first_epoch, mark.first_step
        epochs = self._options.epochs[start.epoch - mark.first_epoch if start else 0 :]
        model.stop_training = False
        history: list[Logs] = []
        with closing(self._callbacks), self._finite.explaining_errors():
            if start and mark.finished and (mark.stopped or not epochs):
                runner.restore(start)
                return []
            self._begin(train, validation)
            for epoch in () if start and position_of(start).stopped else epochs:
                with seeded_python(self._own_seed()):
                    ended = self._epoch(epoch, train, validation)
                history += [] if ended is None else [ended]
                if ended is None or self._agree_to_stop():
                    break
            if self._logs is not None and hasattr(model.optimizer, "finalize_variable_values"):
                model.optimizer.finalize_variable_values(model.trainable_variables)
            self._notebook.recall.raise_if_needed_by("on_train_end")
            self._hooks.on_train_end(self._logs)  # may restore the best weights
            self._callbacks.send_files()
        if snapshotter.resume_point.latest and runner.steps.has_random_ops:
            warnings.warn(
                "The model draws from tf.random, whose state no snapshot can hold, so its draws "
                "after resuming were new ones, and not those of an undisturbed run. Keras 3's "
                "keras.random with a SeedGenerator does resume.",
                stacklevel=1,
            )
        runner.check_weights()
        replicas.share_variables(model, runner.strategy)
        snapshotter.publish_final(interrupted=self._interrupted)
        if history and (bests := [getattr(c, "best", None) for c in self._callbacks.checkpoints]):
            history[-1][BESTS] = bests
        return history

    def _begin(self, train: BatchSource[Any], validation: BatchSource[Any] | None) -> None:
        snapshotter, start = self._snapshotter, self._snapshotter.resume_point.start
        if start is not None:
            self._notebook.restore_tables(snapshotter.own_worker_state(start))
        self._hooks.on_train_begin()
        self._check_restorable()
        self._runner.steps.changes.notice()
        self._notebook.recall.record_hook("call")
        self._non_finite.allow_new()
        if start is not None:
            self._runner.restore(start)
            self._notebook.restore(
                notes := snapshotter.own_worker_state(start),
                snapshotter.rank_dependent_hooks(start),
            )
            self._logs = CODEC.loads(notes["logs"])
            for epoch in (
                range(snapshotter.position.first_epoch, start.epoch) if reads_on(train) else ()
            ):
                snapshotter.drain(train.epoch(epoch))
            done = self._options.epochs[: start.epoch - snapshotter.position.first_epoch]
            skip_passes(validation, sum(map(self._options.validates_after, done)))

    def _epoch(
        self, epoch: int, train: BatchSource[Any], validation: BatchSource[Any] | None
    ) -> Logs | None:
        """None if the driver interrupted it. Its steps are then kept, but it does not count."""
        runner, model, snapshotter = self._runner, self._model, self._snapshotter
        model.reset_metrics()
        self._hooks.on_epoch_begin(epoch)
        self._check_restorable()
        self._notebook.recall.record_hook("epoch")
        tally = self._train_steps(train, epoch)
        self._finite.raise_if_any_failed()  # before validation and the callbacks see the weights
        if self._interrupted:
            return None
        # First, since tf_keras counts the variables of a step's own metrics among the weights.
        logs, stats = self._results(tally, "training data")
        runner.check_weights()
        replicas.share_variables(model, runner.strategy)
        if validation is not None and self._options.validates_after(epoch):
            logs |= {f"val_{name}": value for name, value in self._validate(validation).items()}
            if self._interrupted:
                return None
        self._logs = self._callbacks.end_epoch(epoch, logs)
        ended = self._logs | stats | {"restarts": snapshotter.restarts}
        runner.end_epoch(ended)
        snapshotter.record_epoch_stats(CODEC.dumps_entries(ended))
        snapshotter.publish(self._notes_between_epochs, stop=bool(model.stop_training))
        return ended

    def _check_restorable(self) -> None:
        if self._model.optimizer is not self._optimizer:
            raise ArgumentError(
                "A callback compiled the model again, and workers that are rebuilt from the "
                "creator would lose that. To train in stages, save_weights, and load_weights "
                "into an estimator whose creator compiles for the next stage."
            )
        self._runner.steps.changes.check()

    def _notes_between_epochs(self) -> EncodedWorkerState:
        return self._notebook.between_epochs() | {"logs": CODEC.dumps_entries(self._logs or {})}

    def _train_steps(self, source: BatchSource[Any], epoch: int) -> Tally:
        tally, shares = self._open(source)
        votes = self._callbacks.may_stop_at_a_step
        if tally.steps and votes and self._model.stop_training:
            return tally
        for _ in self._take("train", shares, tally):
            self._finite.after_step(_loss_in(tally.last_logs))
            self._report(tally, source.steps, epoch + 1)
            ends = not self._interrupted and votes and self._agree_to_stop()
            # Other workers than these could not tell from a last step's logs which are metrics.
            is_last = source.fits_any_size and tally.steps == source.steps
            if self._interrupted or (not is_last and self._snapshotter.is_due()):
                self._snapshotter.publish(
                    partial(self._notebook.midway, tally.to_plain()),
                    stop=bool(self._model.stop_training),
                    step=tally.steps,
                    fits_any_size=source.fits_any_size,
                )
            if ends or self._interrupted:
                break
        return tally

    def _open(self, source: BatchSource[Any]) -> tuple[Tally, Iterator[Share[Any]]]:
        """The epoch's tally so far, and the shares that are left."""
        runner, snapshotter = self._runner, self._snapshotter
        if (midway := snapshotter.take_midway()) is None:
            self._notebook.recall.raise_if_incomplete(epoch_has_begun=True)
            return Tally(), source.epoch(runner.epoch)
        steps, seed = (
            position_of(midway).step,
            derive_seed(self._own_seed(), position_of(midway).step),
        )
        last, shares = snapshotter.skip(source, runner.epoch, steps)
        # First, so that the step is traced with the attributes with which the epoch began.
        runner.global_step = midway.global_step
        if last is not None:
            self._prepare("train", self._data("train", last), seed)
        runner.restore(midway)
        own, inherited = (
            snapshotter.own_worker_state(midway),
            snapshotter.inherited_worker_states(midway),
        )
        self._notebook.restore_midway(own, inherited)
        self._notebook.restore(own, snapshotter.rank_dependent_hooks(midway))
        self._notebook.recall.raise_if_incomplete()
        self._model.stop_training = position_of(midway).stopped
        earlier = [Tally.from_plain(CODEC.loads(notes["tally"])) for notes in inherited]
        if snapshotter.has_same_world_size(midway):
            self._notebook.restore_random(own)
            return earlier[0], shares
        seed_python(seed)
        return Tally.inherited(earlier, steps), shares

    def _prepare(self, kind: Kind, data: Any, seed: int) -> None:
        super()._prepare(kind, data, seed)
        self._non_finite.allow_new()

    def _wants_stop(self) -> bool:
        return super()._wants_stop() or self._finite.has_failed

    def _agree_to_stop(self) -> bool:
        runner = self._runner
        own = (bool(self._model.stop_training), runner.channel.stop_requested())
        stops, interrupts = zip(*runner.strategy.gather_objects(own), strict=True)
        self._model.stop_training = any(stops)
        self._interrupted |= any(interrupts)
        return any(stops) or self._interrupted


def _loss_in(logs: Logs) -> float:
    """A custom step may have no "loss". Its first value is then taken for one."""
    loss = logs.get("loss", next(iter(logs.values()), 0.0))
    return float(np.asarray(loss).sum())

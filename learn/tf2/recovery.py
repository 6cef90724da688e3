"""Takes snapshots during a fit, and continues a fit from them after a restart."""

import warnings
from collections.abc import Iterator
from typing import Any

from learn.data.batches import BatchSource, Share
from learn.data.plan import derive_seed
from learn.errors import ArgumentError
from learn.finite import FiniteCheck
from learn.seeding import seed_python
from learn.state.snapshot import FitPosition
from learn.state.snapshotter import Snapshotter, position_of
from learn.tf2.callbacks import CallbackList
from learn.tf2.data.sources import DatasetSource
from learn.tf2.metrics.collection import Logs
from learn.tf2.metrics.meters import Meter
from learn.tf2.optim.finite import NonFiniteWeights
from learn.tf2.saving.codec import CODEC
from learn.tf2.saving.worker_state import WorkerState
from learn.tf2.state import TrainState


class Recovery:
    """Saves and restores one attempt at a fit. All ranks must call each method together.

    The loop calls the methods in the order in which they are defined. After a restart, the model
    is first as the fit found it. `on_train_begin` runs on that model, and the snapshot of the last
    finished epoch is restored. `on_epoch_begin` then runs, and the snapshot from within the epoch
    is restored, if there is one. Each hook thus sees the state that it saw the first time.
    """

    def __init__(self, state: TrainState, callbacks: CallbackList) -> None:
        progress, gather = state.progress, state.strategy.all_gather_objects
        self._state = state
        self._epoch_snapshot = state.resume_point.start  # None in the fit's first epoch
        self._optimizer = state.model.optimizer
        self._non_finite = NonFiniteWeights(state.model)
        saved_step = (state.resume_point.latest or progress).global_step
        self.finite_check = FiniteCheck(
            self._non_finite.find, lambda: progress.global_step, gather, saved_step
        )
        first_position = FitPosition(
            first_epoch=max(progress.epoch, state.options.epochs.start),
            first_step=progress.global_step,
        )
        self._snapshotter = Snapshotter(
            state.resume_point,
            state.strategy.worker_info,
            state.channel,
            gather,
            state.snapshot,
            first_position,
            self.finite_check,
            self._check_restorable,
        )
        callbacks.save_only_if(self.finite_check.weights_are_finite)
        self._worker_state = WorkerState(state, callbacks)

        position = self._snapshotter.position
        progress.epoch, progress.global_step = position.first_epoch, position.first_step
        # The number of epochs that earlier attempts at this fit have finished.
        snapshot = self._epoch_snapshot
        self._finished_epochs = snapshot.epoch - position.first_epoch if snapshot else 0

    @property
    def restarts(self) -> int:
        """The number of times that the workers were restarted during the current epoch."""
        return self._snapshotter.restarts

    def remaining_epochs(self) -> range:
        """Returns the epochs that are left to train, as the callbacks number them."""
        if self._epoch_snapshot and position_of(self._epoch_snapshot).stopped:
            return range(0)
        return self._state.options.epochs[self._finished_epochs :]

    def restore_finished_fit(self) -> bool:
        """Restores the final state and returns True, if an earlier attempt finished the fit."""
        snapshot = self._epoch_snapshot
        if snapshot is None or not self._snapshotter.position.finished or self.remaining_epochs():
            return False
        self._state.restore(snapshot)
        return True

    def before_train_begin(self) -> None:
        """Restores the files of the CSVLoggers, which open them in `on_train_begin`."""
        if self._epoch_snapshot is not None:
            self._worker_state.restore_csv_logs(
                self._snapshotter.own_worker_state(self._epoch_snapshot)
            )

    def after_train_begin(
        self, train: BatchSource[Any], validation: BatchSource[Any] | None
    ) -> None:
        """Records what `on_train_begin` has changed, and restores the last finished epoch."""
        state, snapshotter, snapshot = self._state, self._snapshotter, self._epoch_snapshot
        self._check_restorable()
        state.steps.changes.detect()
        self._worker_state.callback_state.record_hook("call")
        self.register_new_weights()
        if snapshot is None:
            return
        state.restore(snapshot)
        self._worker_state.restore(
            snapshotter.own_worker_state(snapshot), snapshotter.rank_dependent_hooks(snapshot)
        )
        # A tf.data.Dataset cannot seek, so it is moved on to where the finished epochs left it.
        if isinstance(train, DatasetSource) and train.continues_across_epochs:
            for epoch in range(snapshotter.position.first_epoch, snapshot.epoch):
                snapshotter.drain(train.epoch(epoch))
        if isinstance(validation, DatasetSource):
            finished = state.options.epochs[: self._finished_epochs]
            validation.skip_passes(sum(map(state.options.validates_after, finished)))

    def after_epoch_begin(self) -> None:
        """Records what `on_epoch_begin` has changed."""
        self._check_restorable()
        self._worker_state.callback_state.record_hook("epoch")

    def open_epoch(self, source: BatchSource[Any]) -> tuple[Meter, Iterator[Share[Any]]]:
        """Returns the epoch's meter and the batches that are left.

        If the fit was interrupted within this epoch, it restores the snapshot from that point.
        """
        state, snapshotter, worker_state = self._state, self._snapshotter, self._worker_state
        if (snapshot := snapshotter.take_midway()) is None:
            worker_state.callback_state.raise_if_incomplete(epoch_has_begun=True)
            return Meter(), source.epoch(state.progress.epoch)

        position = position_of(snapshot)
        seed = derive_seed(state.epoch_seed, position.step)
        last_share, shares = snapshotter.skip(source, state.progress.epoch, position.step)
        # The step is traced before the snapshot is restored, so that its graph holds the Python
        # values with which the epoch began, as it did the first time.
        state.progress.global_step = snapshot.global_step
        if last_share is not None:
            class_weight = state.options.class_weight
            data = state.input_adapter.with_class_weights(last_share.batch, class_weight)
            state.prepare_steps("train", data, seed)
            self.register_new_weights()
        state.restore(snapshot)

        own, inherited = (
            snapshotter.own_worker_state(snapshot),
            snapshotter.inherited_worker_states(snapshot),
        )
        meters = worker_state.restore_mid_epoch(own, inherited)
        worker_state.restore(own, snapshotter.rank_dependent_hooks(snapshot))
        worker_state.callback_state.raise_if_incomplete()
        state.model.stop_training = position.stopped
        if snapshotter.has_same_world_size(snapshot):
            worker_state.restore_random_state(own)
            return meters[0], shares
        seed_python(seed)
        return Meter.inherit(meters, position.step), shares

    def register_new_weights(self) -> None:
        """Accepts any NaNs and infinities with which new weights were created, as in a mask."""
        self._non_finite.register_new_weights()

    def after_step(self, source: BatchSource[Any], meter: Meter) -> None:
        """Takes a snapshot if one is due, or if the driver has interrupted the fit."""
        # None is due after the last step. Workers that resumed from it would run no step, and so
        # could not tell which of the logs are metrics.
        is_last = source.fits_any_size and meter.steps == source.steps
        if self._state.interrupted or (not is_last and self._snapshotter.is_due()):
            self._snapshotter.publish(
                lambda: self._worker_state.capture_mid_epoch(meter),
                stop=bool(self._state.model.stop_training),
                step=meter.steps,
                fits_any_size=source.fits_any_size,
            )

    def after_epoch(self, results: Logs) -> None:
        """Takes the snapshot of a finished epoch."""
        self._snapshotter.record_epoch_stats(CODEC.dumps_entries(results))
        self._snapshotter.publish(
            self._worker_state.capture_between_epochs, stop=bool(self._state.model.stop_training)
        )

    def before_train_end(self) -> None:
        """Raises if `on_train_end` would run on a callback whose state could not be restored."""
        self._worker_state.callback_state.raise_if_needed_by("on_train_end")

    def after_train_end(self) -> None:
        """Takes the last snapshot, and warns if a restart has changed the model's random draws."""
        if self._state.resume_point.latest and self._state.steps.has_random_ops:
            warnings.warn(
                "The model draws from tf.random, whose state no snapshot can hold, so after the "
                "restart it got other random numbers than an uninterrupted run would. For "
                "repeatable results, use Keras 3's keras.random with a SeedGenerator.",
                stacklevel=1,
            )
        self._snapshotter.publish_final(interrupted=self._state.interrupted)

    def _check_restorable(self) -> None:
        """Raises if a callback has changed the model in a way that no snapshot can hold."""
        if self._state.model.optimizer is not self._optimizer:
            raise ArgumentError(
                "A callback compiled the model again, and workers that are rebuilt from the "
                "creator would lose that. To train in stages, call save_weights, and then "
                "load_weights on a new estimator whose creator compiles the model for the next "
                "stage."
            )
        self._state.steps.changes.check()

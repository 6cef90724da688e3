"""The training loop for Keras models.

It calls the model's own `train_step` and Keras's own callbacks, but not `keras.Model.fit`. That
method reads ahead on another thread, shows callbacks only this worker's logs, and has no way for
the workers to agree on ending an epoch.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from learn import metric_names
from learn.data.batches import BatchSource
from learn.seeding import seeded_python
from learn.tf2 import validation
from learn.tf2.adapters.library import overrides
from learn.tf2.callbacks import CallbackList
from learn.tf2.distributed import replicas
from learn.tf2.metrics.collection import Logs
from learn.tf2.metrics.meters import Meter, merge_results, report_progress
from learn.tf2.recovery import Recovery
from learn.tf2.state import TrainState

# The key under which the last epoch's results hold each ModelCheckpoint's best value. The driver
# copies these values to the user's own callback objects.
CHECKPOINT_BESTS = "orca.bests"


@dataclass
class Batches:
    """The data of one fit."""

    train: BatchSource[Any]
    validation: BatchSource[Any] | None = None


def train(state: TrainState, batches: Batches, callbacks: CallbackList) -> list[Logs]:
    """Trains for the epochs in `state.options`, and returns the logs and statistics of each.

    All ranks must call it together. It calls the hooks in the same order as Keras:

        on_train_begin
        for each epoch:
            on_epoch_begin
            for each training batch:
                on_train_batch_begin, train_step, on_train_batch_end
            on_test_begin
            for each validation batch:
                on_test_batch_begin, test_step, on_test_batch_end
            on_test_end
            on_epoch_end
        on_train_end

    The batch hooks get logs over this worker's rows, and the others get logs over all rows. After
    a restart, `on_train_begin` and `on_epoch_begin` run again, and `Recovery` then restores the
    model and the callbacks' attributes from the snapshot.
    """
    model, recovery = state.model, Recovery(state, callbacks)
    history: list[Logs] = []
    model.stop_training = False
    with recovery.finite_check.explaining_errors():
        if recovery.restore_finished_fit():
            return []
        recovery.before_train_begin()
        callbacks.hooks.on_train_begin()
        recovery.after_train_begin(batches.train, batches.validation)

        for epoch in recovery.remaining_epochs():
            with seeded_python(state.epoch_seed):
                results = _train_epoch(state, batches, callbacks, recovery, epoch)
            if results is None:
                break
            history.append(results)
            if _agree_to_stop(state):
                break

        # An optimizer with use_ema=True replaces the weights with their moving averages here.
        if state.epoch_logs is not None and hasattr(model.optimizer, "finalize_variable_values"):
            model.optimizer.finalize_variable_values(model.trainable_variables)
        recovery.before_train_end()
        callbacks.hooks.on_train_end(state.epoch_logs)  # EarlyStopping may restore weights here.
        callbacks.send_files()

    state.check_replicas()
    replicas.broadcast_variables(model, state.strategy)
    recovery.after_train_end()
    if history and (bests := callbacks.checkpoint_bests()):
        history[-1][CHECKPOINT_BESTS] = bests
    return history


def _train_epoch(
    state: TrainState, batches: Batches, callbacks: CallbackList, recovery: Recovery, epoch: int
) -> Logs | None:
    """Trains and validates for one epoch, and returns its logs and statistics.

    Returns None if the driver interrupts the epoch. The weights then keep the steps that were
    taken, but the epoch does not count as finished.
    """
    state.model.reset_metrics()
    callbacks.hooks.on_epoch_begin(epoch)
    recovery.after_epoch_begin()

    meter = _train_steps(state, batches, callbacks, recovery, epoch)
    recovery.finite_check.raise_if_any_failed()  # before validation and callbacks see the weights
    if state.interrupted:
        return None
    # The metrics are merged before the weights are compared, because tf_keras counts the variables
    # of a custom step's metrics among the weights.
    logs, statistics = merge_results(state, meter, "training data")
    state.check_replicas()
    replicas.broadcast_variables(state.model, state.strategy)

    if batches.validation is not None and state.options.validates_after(epoch):
        scores = validation.validate(
            state, batches.validation, callbacks, after_trace=recovery.register_new_weights
        )
        if state.interrupted:
            return None
        validation_logs = {f"val_{name}": value for name, value in scores.items()}
        _check_names(state, callbacks, logs, validation_logs)
        logs |= validation_logs
    elif batches.validation is None:
        _check_names(state, callbacks, logs, ())

    state.epoch_logs = callbacks.on_epoch_end(epoch, logs)
    results = state.epoch_logs | statistics | {"restarts": recovery.restarts}
    state.finish_epoch(results)
    recovery.after_epoch(results)
    return results


def _train_steps(
    state: TrainState,
    batches: Batches,
    callbacks: CallbackList,
    recovery: Recovery,
    epoch: int,
) -> Meter:
    """Runs the training steps that are left in the epoch."""
    source = batches.train
    meter, shares = recovery.open_epoch(source)
    if meter.steps and callbacks.may_stop_mid_epoch and state.model.stop_training:
        return meter  # A callback had ended this epoch just before the restart.
    for share in meter.time_waits(shares):
        data = state.input_adapter.with_class_weights(share.batch, state.options.class_weight)
        if not meter.steps:
            state.prepare_steps("train", data, state.epoch_seed)
            recovery.register_new_weights()
            _check_names_before_training(state, batches, callbacks, data)
        _train_step(state, data, share.rows, callbacks, recovery, meter)
        recovery.finite_check.after_step(_loss_in(meter.last_logs))
        report_progress(state, callbacks, meter, source.steps, epoch + 1)
        stops = state.interrupted or (callbacks.may_stop_mid_epoch and _agree_to_stop(state))
        recovery.after_step(source, meter)
        if stops:
            break
    return meter


def _train_step(
    state: TrainState,
    data: Any,
    rows: int,
    callbacks: CallbackList,
    recovery: Recovery,
    meter: Meter,
) -> None:
    """Trains on this worker's share of one global batch."""
    step = meter.steps
    if callbacks.has_batch_hooks:
        callbacks.hooks.on_train_batch_begin(step)

    # This runs the model's train_step: the forward and backward passes, the all-reduce of the
    # gradients, and the optimizer's step. The vote on stopping travels with the gradients.
    wants_stop = state.channel.stop_requested() or recovery.finite_check.has_failed
    logs, any_wants_stop = state.steps.run("train", data, rows, wants_stop)
    state.progress.global_step += 1
    state.interrupted |= any_wants_stop
    meter.add_step(rows, logs)

    if callbacks.has_batch_hooks:
        callbacks.hooks.on_train_batch_end(step, dict(meter.last_logs))
    state.check_replicas_after_first_step()


def _check_names_before_training(
    state: TrainState, batches: Batches, callbacks: CallbackList, data: Any
) -> None:
    """Checks the names against the traced step. Any that are still unknown wait for the epoch."""
    if not (keys := state.steps.log_keys(data)):
        return
    if batches.validation is None:
        _check_names(state, callbacks, keys, ())
    elif not overrides(state.model, "train_step", "test_step"):
        _check_names(state, callbacks, keys, [f"val_{key}" for key in keys])


def _check_names(
    state: TrainState,
    callbacks: CallbackList,
    train_keys: Collection[str],
    validation_keys: Collection[str],
) -> None:
    """Raises if a callback's `monitor=` or a search's `metric=` matches none of the logs."""
    for monitor in callbacks.monitors:
        monitor.check(train_keys, validation_keys)
    if state.options.search_metric is not None:
        keys = [*train_keys, *validation_keys]
        metric_names.require(state.options.search_metric, keys, "metric=")


def _agree_to_stop(state: TrainState) -> bool:
    """Returns whether a callback or the driver has asked any worker to stop. It is a collective."""
    votes = (bool(state.model.stop_training), state.channel.stop_requested())
    by_callback, by_driver = zip(*state.strategy.all_gather_objects(votes), strict=True)
    state.model.stop_training = any(by_callback)
    state.interrupted |= any(by_driver)
    return any(by_callback) or state.interrupted


def _loss_in(logs: Logs) -> float:
    """Returns a step's loss. If a custom step logs no "loss", its first value is used."""
    loss = logs.get("loss", next(iter(logs.values()), 0.0))
    return float(np.asarray(loss).sum())

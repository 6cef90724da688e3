"""The evaluation loop, for `evaluate` and for the validation after each epoch of a fit."""

from collections.abc import Callable
from typing import Any

from learn.data.batches import BatchSource
from learn.seeding import seeded_python
from learn.tf2.callbacks import CallbackList
from learn.tf2.metrics.collection import Logs
from learn.tf2.metrics.meters import Meter, merge_results, report_progress
from learn.tf2.state import TrainState


def evaluate(state: TrainState, source: BatchSource[Any], callbacks: CallbackList) -> Logs:
    """Runs one call of `evaluate`, and returns the logs over all workers' rows."""
    with seeded_python(state.epoch_seed):
        logs = validate(state, source, callbacks)
        state.check_replicas()
        callbacks.send_files()
    return logs


def validate(
    state: TrainState,
    source: BatchSource[Any],
    callbacks: CallbackList,
    after_trace: Callable[[], None] = lambda: None,
) -> Logs:
    """Runs the model's `test_step` on every batch, and returns the logs over all workers' rows.

    All ranks must call it together. `after_trace` is called before the first step, when tracing
    has created any new weights.
    """
    callbacks.hooks.on_test_begin()
    state.model.reset_metrics()
    meter = Meter()
    # If each worker reads batches of its own, the number of global batches is not known.
    global_steps = source.steps if source.fits_any_size else None
    with state.steps.metrics.function_metrics.evaluation_scope(global_steps):
        for step, share in enumerate(meter.time_waits(source.epoch(0))):
            if step == 0:
                state.prepare_steps("test", share.batch, state.epoch_seed)
                after_trace()
            if callbacks.has_batch_hooks:
                callbacks.hooks.on_test_batch_begin(step)

            wants_stop = state.channel.stop_requested()
            logs, any_wants_stop = state.steps.run("test", share.batch, share.rows, wants_stop)
            state.interrupted |= any_wants_stop
            meter.add_step(share.rows, logs)

            if callbacks.has_batch_hooks:
                callbacks.hooks.on_test_batch_end(step, dict(meter.last_logs))
            state.check_replicas_after_first_step()
            report_progress(state, callbacks, meter, source.steps, None)
            if state.interrupted:
                break
        logs, _ = merge_results(state, meter, "data to evaluate")
    callbacks.hooks.on_test_end(logs)
    return logs

"""Runs the model's `predict_step` on batches, and converts its outputs to NumPy."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from learn.data.columns import Batch
from learn.distributed.channel import Progress
from learn.errors import DataError
from learn.prediction.outputs import Array, Output, Ragged, map_arrays
from learn.tf2.adapters.isolation import device_scope
from learn.tf2.callbacks import CallbackList
from learn.tf2.state import TrainState


@contextmanager
def predicting(
    state: TrainState, callbacks: CallbackList
) -> Iterator[Callable[[Batch, int], Output]]:
    """Yields a function that predicts one batch. It runs no collective."""
    hooks, step_numbers = callbacks.hooks, itertools.count()

    def predict(batch: Batch, rows: int) -> Output:
        step = next(step_numbers)
        hooks.on_predict_batch_begin(step)
        outputs = state.steps.predict(state.input_adapter.features(batch))
        hooks.on_predict_batch_end(step, {"outputs": outputs})
        if state.throttle.is_due():
            state.channel.send(Progress(step=step + 1))
        return map_arrays(_to_array, outputs)

    with device_scope(has_gpu=state.strategy.worker_info.has_gpu):
        hooks.on_predict_begin()
        state.steps.drop_stale_traces()
        yield predict
        hooks.on_predict_end()


def _to_array(output: Any) -> Array:
    """Converts one output tensor. Half precision becomes float32."""
    if isinstance(output, tf.RaggedTensor) and None not in output.shape[2:].as_list():
        is_nested = isinstance(output.values, tf.RaggedTensor)
        values: Any = _to_array(output.values.to_tensor() if is_nested else output.values)
        rows = np.split(values, output.row_splits.numpy()[1:-1])
        return Ragged.of(rows, (None, *values.shape[1:]), values.dtype)
    if not isinstance(output, tf.Tensor):
        raise DataError(
            f"The model returned a {type(output).__name__} among its outputs. predict takes dense "
            "tensors and tensors with one ragged axis, alone or in lists and dicts."
        )
    is_half_precision = output.dtype in (tf.float16, tf.bfloat16)
    return np.asarray((tf.cast(output, tf.float32) if is_half_precision else output).numpy())

"""Runs a torch model on batches to predict. It uses no collective, so it also runs in Spark."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from learn.data.columns import Batch
from learn.distributed.channel import Progress
from learn.prediction.outputs import Output
from learn.pytorch.data import devices, rows, tensors
from learn.pytorch.distributed.forward_updates import preserving_embeddings
from learn.pytorch.losses.step_info import StepInfo
from learn.pytorch.state import TrainState


@contextmanager
def predicting(state: TrainState) -> Iterator[Callable[[Batch, int], Output]]:
    """Yields a function that takes a batch and its number of rows, and returns the predictions.

    The hooks run in this order.

        before_pred_epoch
          before_pred_iter
          on_pred_forward
          after_pred_iter
        after_pred_epoch
    """
    for model in state.models:
        model.eval()
    state.batch_norm.find_layers(state.models)
    state.batch_idx = 0
    collate = state.config.get("collate_fn")
    with preserving_embeddings(state.models):
        state.callbacks.call("before_pred_epoch")
        yield partial(_predict_batch, state, collate)
        state.callbacks.call("after_pred_epoch")


def _predict_batch(
    state: TrainState, collate: rows.Collate | None, batch: Batch, num_rows: int
) -> Output:
    # Gradients are disabled for each batch, because the caller's own code runs between batches.
    with torch.no_grad():
        state.reset_step(StepInfo(num_rows))
        state.batch = rows.features_to_predict(batch, collate, state.float_dtype)
        if state.strategy.worker_info.has_gpu:
            state.batch = devices.to_device(state.batch, state.device)
        state.callbacks.call("before_pred_iter")
        with state.syncing_layers():
            if state.operator is None:
                state.callbacks.call_main("on_pred_forward")
            else:
                state.output = state.operator.predict_batch(state.batch)
        state.callbacks.call("after_pred_iter")
    state.batch_idx += 1
    if state.pace.is_due():
        state.channel.send(Progress(step=state.batch_idx))
    return tensors.to_output(state.output, num_rows)

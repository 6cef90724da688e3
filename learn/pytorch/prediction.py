"""Runs a torch model on batches to predict. It uses no collective, so it also runs in Spark."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from learn.data.columns import Batch
from learn.distributed.channel import Progress
from learn.errors import DataError
from learn.prediction.outputs import Output, map_arrays, without_unit_axes
from learn.prediction.scores import ScoreRule, unknown_loss_error
from learn.pytorch.callbacks import CallbackList
from learn.pytorch.data import devices, rows, tensors
from learn.pytorch.distributed.forward_updates import preserving_embeddings
from learn.pytorch.losses.step_info import StepInfo
from learn.pytorch.losses.wrapper import LossWrapper
from learn.pytorch.options import Options
from learn.pytorch.runner_view import RunnerView
from learn.pytorch.state import TrainState

DEFAULT_OPTIONS = Options(callbacks=CallbackList(None))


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
    return map_arrays(lambda leaf: without_unit_axes(_to_array(leaf), num_rows), state.output)


def _to_array(leaf: Any) -> np.ndarray:
    if not isinstance(leaf, torch.Tensor | np.ndarray):
        raise DataError(
            f"The model's output holds a {type(leaf).__name__}, and predict takes only tensors, "
            "alone or in tuples and dicts. Pick the tensors in MainCallback.on_pred_forward."
        )
    return tensors.to_numpy(leaf)


def score_rules(runner: RunnerView) -> list[ScoreRule]:
    """Describes the model's one output by its loss. Raises unless that is a classifier's loss."""
    criterion = runner.criterion
    loss = criterion.wrapped_loss if isinstance(criterion, LossWrapper) else criterion
    scores = criterion.scores if isinstance(criterion, LossWrapper) else None
    if scores in (None, "values"):
        raise unknown_loss_error(
            None if loss is None else getattr(loss, "__name__", type(loss).__name__),
            "nn.CrossEntropyLoss, nn.NLLLoss, nn.BCEWithLogitsLoss, nn.BCELoss or a subclass",
        )
    # torch's losses have the classes on axis 1. A subclass's own forward may move them there.
    is_stock = type(loss).forward.__module__.startswith("torch.")
    rule = ScoreRule(
        scores="probabilities" if scores == "probabilities" else "logits",
        exclusive=scores == "class logits",
        axis=1 if is_stock else None,
    )
    return [rule]

"""Runs the model's `predict_step` on batches, and converts its outputs to NumPy."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from learn.data.columns import Batch
from learn.distributed.channel import Progress
from learn.errors import DataError
from learn.prediction.outputs import Array, Output, Ragged, map_arrays
from learn.prediction.scores import ScoreRule, unknown_loss_error
from learn.tf2.adapters.isolation import device_scope
from learn.tf2.adapters.library import is_stock, keras_of, loss_name
from learn.tf2.callbacks import CallbackList
from learn.tf2.data import matching, tensors
from learn.tf2.data.model_inputs import declared_tensors, losses_by_name
from learn.tf2.metrics import logits
from learn.tf2.options import Options
from learn.tf2.state import TrainState

DEFAULT_OPTIONS = Options()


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
        return map_arrays(to_array, outputs)

    with device_scope(has_gpu=state.strategy.worker_info.has_gpu):
        hooks.on_predict_begin()
        state.steps.drop_stale_traces()
        yield predict
        hooks.on_predict_end()


def to_array(output: Any) -> Array:
    """Converts one output tensor. Half precision becomes float32."""
    if isinstance(output, tf.RaggedTensor) and None not in output.shape[2:].as_list():
        is_nested = isinstance(output.values, tf.RaggedTensor)
        values: Any = to_array(output.values.to_tensor() if is_nested else output.values)
        rows = np.split(values, output.row_splits.numpy()[1:-1])
        return Ragged.of(rows, (None, *values.shape[1:]), values.dtype)
    if not isinstance(output, tf.Tensor):
        raise DataError(
            f"The model returned a {type(output).__name__} among its outputs. predict takes only "
            "dense tensors and tensors with one ragged axis, alone or in lists and dicts. Convert "
            "that output to a dense tensor inside the model."
        )
    is_half_precision = output.dtype in (tf.float16, tf.bfloat16)
    return np.asarray((tf.cast(output, tf.float32) if is_half_precision else output).numpy())


def score_rules(runner: Any, options: Options) -> list[ScoreRule]:
    """Describes each output by its loss. Raises unless at least one has a classifier's loss."""
    model, activated = runner.model, _activated_outputs(runner.state)
    losses = losses_by_name(model, list(activated))
    rules = [_score_rule(model, name, losses[name], activated[name]) for name in activated]
    if not any(rule.is_classifier for rule in rules):
        names = [loss_name(loss) for loss in losses.values() if loss is not None]
        raise unknown_loss_error(names[0] if names else None, "one of Keras's crossentropy losses")
    return rules


def _score_rule(model: Any, name: str, loss: Any, is_activated: bool) -> ScoreRule:
    if loss is None:
        return ScoreRule(name=name, scores="unused")
    if isinstance(loss, str):
        loss = keras_of(model).losses.get(loss)
    settings = loss.get_config() if hasattr(loss, "fn") and is_stock(loss.fn) else {}
    if not hasattr(loss, "fn"):  # In a step, Keras wraps a function in an object of this form.
        loss = SimpleNamespace(fn=loss)
    function = loss_name(loss.fn) if is_stock(loss.fn) else ""
    takes_logits = logits.stock_activation(loss) is not None
    if not (takes_logits or function.endswith("crossentropy")):
        return ScoreRule(name=name, scores="values")
    return ScoreRule(
        name=name,
        # After a final sigmoid or softmax the output is a probability, whatever from_logits says.
        scores="logits" if takes_logits and not is_activated else "probabilities",
        exclusive="categorical" in function,
        axis=settings.get("axis", -1),
    )


def _activated_outputs(state: TrainState) -> dict[str, bool]:
    """Returns, by the name of each output, whether it comes from a sigmoid or a softmax."""
    model, found = state.model, []

    def trace(x: Any) -> None:
        outputs = model.predict_step(matching.without_labels(x))
        dense = tf.nest.map_structure(lambda out: getattr(out, "flat_values", out), outputs)
        found.append(tf.nest.map_structure(logits.is_activated, dense))

    # Some models cannot be traced, and a subclassed one does not always know its inputs.
    with suppress(Exception), device_scope(has_gpu=False):
        tf.function(trace).get_concrete_function(_input_spec(state))
    if not found:
        outputs = declared_tensors(model, "output")
        loss = getattr(model, "loss", None)
        outputs = loss if outputs is None and isinstance(loss, Mapping | list | tuple) else outputs
        is_single = len(tf.nest.flatten(outputs)) == 1
        is_activated = is_single and logits.last_activation(model) in ("sigmoid", "softmax")
        found.append(tf.nest.map_structure(lambda _: is_activated, outputs))
    return matching.by_name(found[-1], getattr(model, "output_names", None))


def _input_spec(state: TrainState) -> tensors.BatchSpec:
    """Returns the spec of the inputs that the model declares, or else of those that built it."""
    if (inputs := declared_tensors(state.model, "input")) is not None:
        return tensors.spec_of(inputs)
    for kind, saved in state.steps.builds:
        spec = tensors.spec_from_json(saved)
        return spec[0] if kind in ("train", "test") and isinstance(spec, tuple) else spec
    return tf.TensorSpec([None, *state.model.get_build_config()["input_shape"][1:]])

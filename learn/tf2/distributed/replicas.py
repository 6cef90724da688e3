"""Keeps the workers' copies of a model equal, and refuses models for which that cannot work."""

import json
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from learn.errors import ArgumentError
from learn.tf2.adapters.library import (
    is_keras_2,
    keras_of,
    layers_of,
    loss_name,
    overrides,
    weights_of,
)
from learn.tf2.losses import recognition
from learn.tf2.saving import model_state, optimizers
from learn.tf2.strategy import Strategy

# The names of the variables in keras.random.SeedGenerator and tf.random.Generator.
_GENERATOR_STATES = ("seed_generator_state", "StateVar:0")
# TensorFlow lists all of a layer's attributes again in attributes with this prefix.
_TRACKING_PREFIX = "_self_"


def check_model(model: Any, workers: int) -> None:
    """Raises if the estimator cannot train this model on so many workers."""
    for method in ("fit", "evaluate", "make_train_function", "make_test_function"):
        if overrides(model, method):
            raise ArgumentError(
                f"The model overrides {method}(), which the estimator does not call. Move that "
                "work into train_step, test_step or a callback."
            )
    if workers > 1 and (reason := _layer_problem(model) or _compile_problem(model)):
        raise ArgumentError(f"{reason}, or use one worker.")


def _layer_problem(model: Any) -> str | None:
    """Returns the start of an error message if a layer cannot run on several workers."""
    for layer in layers_of(model)[1:]:
        if isinstance(layer, keras_of(model).layers.RNN) and layer.stateful:
            return (
                f"The layer {layer.name!r} has stateful=True, and its state cannot follow rows "
                "between workers. Turn it off"
            )
    return None


def _compile_problem(model: Any) -> str | None:
    """Returns the start of an error message if a `compile` argument needs a single worker."""
    # With a GPU, Keras 3 turns its default into jit_compile=True. It is then ignored, not refused.
    if model.jit_compile and not tf.config.list_physical_devices("GPU"):
        return "jit_compile=True cannot be used, since XLA cannot run the collectives. Turn it off"
    has_own_step = overrides(model, "train_step", "test_step")
    for loss in recognition.compiled_losses(model) if has_own_step else ():
        if recognition.combines_rows(loss):
            return (
                f"The loss {loss_name(loss)} is computed over the whole batch, which a train_step "
                "or test_step of your own does not see. Use Keras's own steps or a loss of each "
                "row (Dice and Tversky take axis=)"
            )
    return None


def broadcast_vocabularies(model: Any, strategy: Strategy) -> None:
    """Gives every worker rank 0's vocabularies. All ranks must call it together."""
    own = model_state.vocabularies_of(model) if strategy.worker_info.size > 1 else []
    if own and len(set(strategy.all_gather_objects(zlib.crc32(json.dumps(own).encode())))) > 1:
        model_state.set_vocabularies(model, strategy.broadcast_object(own))


def broadcast_variables(model: Any, strategy: Strategy) -> None:
    """Gives every worker rank 0's weights and optimizer state. All ranks must call it together."""
    variables = weights_of(model)
    for optimizer in optimizers.optimizers_of(model):
        variables += optimizers.variables_of(optimizer)
    if differing := _find_differing(variables, strategy):
        for variable, value in differing:
            variable.assign(value)
        model_state.refresh_normalization(model)


def check_weights(model: Any, strategy: Strategy, exempt: list[Any]) -> None:
    """Raises if a weight differs between the workers by more than the rounding of different CPUs.

    It skips the `exempt` weights, and the states of metrics and random generators. Those are each
    worker's own, though tf_keras lists them among the weights.
    """
    if strategy.worker_info.size == 1:
        return
    metrics = [*model.metrics, *(m for m, _ in _attributes(model, keras_of(model).metrics.Metric))]
    skipped = set(map(id, [*exempt, *(v for metric in metrics for v in metric.variables)]))
    named_weights = [(weight, getattr(weight, "path", weight.name)) for weight in weights_of(model)]
    if not is_keras_2(model):  # Keras 3 does not list a layer's tf.Variables among its weights.
        named_weights += [
            (v, name) for v, name in _attributes(model, tf.Variable) if v.dtype != tf.string
        ]
    weights = [
        weight
        for weight, _ in named_weights
        if id(weight) not in skipped and not weight.name.endswith(_GENERATOR_STATES)
    ]
    if not (differing := _find_differing(weights, strategy)):
        return
    diverged = {id(weight) for weight, value in differing if not _is_close(weight.numpy(), value)}
    own_names = [name for weight, name in named_weights if id(weight) in diverged]
    if names := [name for each in strategy.all_gather_objects(own_names) for name in each]:
        raise ArgumentError(
            f"The weight {names[0]!r} differs between the workers, so they no longer train one "
            "model. A layer or a train_step must not change a weight from its own rows, except by "
            "gradients from tf.GradientTape, and a callback must do the same on every worker. "
            "Change that, or use one worker."
        )


def _attributes(model: Any, kind: type) -> Iterator[tuple[Any, str]]:
    """Yields the layers' attributes of this type, also from lists and dicts, with their names."""
    for layer in layers_of(model):
        for name, value in vars(layer).items():
            members = list(value.values()) if isinstance(value, dict) else value
            for member in members if isinstance(members, list | tuple) else [members]:
                if isinstance(member, kind) and not name.startswith(_TRACKING_PREFIX):
                    yield member, f"{layer.name}/{name}"


def _find_differing(variables: list[Any], strategy: Strategy) -> list[tuple[Any, np.ndarray]]:
    """Returns the variables whose bits differ between any two workers, each with rank 0's value."""
    if strategy.worker_info.size == 1:
        return []
    digests = strategy.all_gather_objects([zlib.crc32(v.numpy().tobytes()) for v in variables])
    if len({len(own) for own in digests}) > 1:
        raise ArgumentError(
            "The workers' models have different numbers of variables. Make the model creator "
            "build the same model every time."
        )
    differing = [v for v, *each in zip(variables, *digests, strict=True) if len(set(each)) > 1]
    if not differing:
        return []
    rank_zero_values = strategy.broadcast_object([variable.numpy() for variable in differing])
    return list(zip(differing, rank_zero_values, strict=True))


def _is_close(own: np.ndarray, other: np.ndarray) -> bool:
    if own.dtype.kind in "biuO":
        return np.array_equal(own, other)
    return np.allclose(own, other, 1e-5, 1e-7, equal_nan=True)

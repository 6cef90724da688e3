"""Keeps the workers' copies of a model the same, and refuses what cannot be kept so."""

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

_ONE_WORKER = "or use one worker."
# The names of the variables in keras.random.SeedGenerator and tf.random.Generator.
_GENERATOR_STATES = ("seed_generator_state", "StateVar:0")
_TRACKING_PREFIX = "_self_"  # of the attributes in which TensorFlow lists all the others again


def check_model(model: Any, workers: int) -> None:
    for method in ("fit", "evaluate", "make_train_function", "make_test_function"):
        if overrides(model, method):
            raise ArgumentError(
                f"The model overrides {method}(), which the estimator does not call. Move that "
                "work into train_step, test_step or a callback."
            )
    if workers > 1 and (reason := _layer_problem(model) or _compile_problem(model)):
        raise ArgumentError(f"{reason}, {_ONE_WORKER}")


def _layer_problem(model: Any) -> str | None:
    for layer in layers_of(model)[1:]:
        if isinstance(layer, keras_of(model).layers.RNN) and layer.stateful:
            return (
                f"The layer {layer.name!r} has stateful=True, and its state cannot follow rows "
                "between workers. Turn it off"
            )
    return None


def _compile_problem(model: Any) -> str | None:
    # On a GPU it is what Keras 3's default turns into, so there it is only left unused.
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


def share_vocabularies(model: Any, strategy: Strategy) -> None:
    """Gives every worker rank 0's."""
    own = model_state.vocabularies_of(model) if strategy.worker_info.size > 1 else []
    if own and len(set(strategy.gather_objects(zlib.crc32(json.dumps(own).encode())))) > 1:
        first = strategy.gather_objects(None if strategy.worker_info.rank else own)[0]
        model_state.set_vocabularies(model, first)


def share_variables(model: Any, strategy: Strategy) -> None:
    """Gives every worker rank 0's weights and optimizer state."""
    variables = weights_of(model)
    for optimizer in optimizers.optimizers_of(model):
        variables += optimizers.variables_of(optimizer)
    if differing := _differing(variables, strategy):
        for variable, value in differing:
            variable.assign(value)
        model_state.refresh(model)


def check_weights(model: Any, strategy: Strategy, exempt: list[Any]) -> None:
    """Raises if a weight differs between the workers by more than one CPU's rounding.

    The states of metrics and of random generators are each worker's own, though tf_keras lists
    them among the weights.
    """
    if strategy.worker_info.size == 1:
        return
    metrics = [*model.metrics, *(m for m, _ in _attributes(model, keras_of(model).metrics.Metric))]
    skipped = set(map(id, [*exempt, *(v for metric in metrics for v in metric.variables)]))
    named = [(weight, getattr(weight, "path", weight.name)) for weight in weights_of(model)]
    if not is_keras_2(model):  # Keras 3 does not list a layer's tf.Variables among its weights.
        named += [(v, name) for v, name in _attributes(model, tf.Variable) if v.dtype != tf.string]
    weights = [
        weight
        for weight, _ in named
        if id(weight) not in skipped and not weight.name.endswith(_GENERATOR_STATES)
    ]
    if not (differing := _differing(weights, strategy)):
        return
    apart = {id(weight) for weight, first in differing if not _is_close(weight.numpy(), first)}
    own = [name for weight, name in named if id(weight) in apart]
    if names := [name for each in strategy.gather_objects(own) for name in each]:
        raise ArgumentError(
            f"The weight {names[0]!r} came apart between the workers. A layer or a train_step "
            "must not change a weight from its own rows, except by gradients from "
            "tf.GradientTape, and a callback must do the same on every worker. Change that, "
            f"{_ONE_WORKER}"
        )


def _attributes(model: Any, kind: type) -> Iterator[tuple[Any, str]]:
    """Yields the layers' attributes of this type, also from lists and dicts, with their names."""
    for layer in layers_of(model):
        for name, value in vars(layer).items():
            members = list(value.values()) if isinstance(value, dict) else value
            for member in members if isinstance(members, list | tuple) else [members]:
                if isinstance(member, kind) and not name.startswith(_TRACKING_PREFIX):
                    yield member, f"{layer.name}/{name}"


def _differing(variables: list[Any], strategy: Strategy) -> list[tuple[Any, np.ndarray]]:
    """Returns the variables whose bits differ between any two workers, each with rank 0's value."""
    if strategy.worker_info.size == 1:
        return []
    digests = strategy.gather_objects([zlib.crc32(v.numpy().tobytes()) for v in variables])
    if len({len(own) for own in digests}) > 1:
        raise ArgumentError(
            "The workers' models have different numbers of variables. The model creator must "
            "build the same model every time."
        )
    apart = [v for v, *each in zip(variables, *digests, strict=True) if len(set(each)) > 1]
    if not apart:
        return []
    first = strategy.gather_objects(
        None if strategy.worker_info.rank else [v.numpy() for v in apart]
    )[0]
    return list(zip(apart, first, strict=True))


def _is_close(own: np.ndarray, first: np.ndarray) -> bool:
    if own.dtype.kind in "biuO":
        return np.array_equal(own, first)
    return np.allclose(own, first, 1e-5, 1e-7, equal_nan=True)

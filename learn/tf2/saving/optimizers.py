"""Saves and restores optimizers: those of Keras 3, and tf_keras's current and legacy ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from learn.tf2.adapters.library import is_keras_2, library_of, unique, weights_of


@dataclass(frozen=True)
class OptimizerState:
    """The state of one optimizer. Checkpoints store these fields by name."""

    kind: str  # the name of the optimizer's class
    trains: list[int]  # the indices of the weights that it trains; empty before the first step
    values: list[np.ndarray]
    learning_rate: float | None  # saved because callbacks change it; None for a schedule


def optimizers_of(model: Any) -> list[Any]:
    """Returns the compiled optimizer, then any others that the model holds for a custom step."""
    members = [getattr(model, "optimizer", None)]
    for name, value in vars(model).items():
        if not name.startswith("__"):
            contents = value.values() if isinstance(value, dict) else value
            members += contents if isinstance(value, dict | list | tuple) else [value]
    return unique(m for m in members if library_of(m) and hasattr(m, "apply_gradients"))


def variables_of(optimizer: Any) -> list[Any]:
    variables = optimizer.variables
    return list(variables() if callable(variables) else variables) + _loss_scale(optimizer)


def _loss_scale(optimizer: Any) -> list[Any]:
    """Returns tf_keras's loss scale and its counter. Only Keras 3 lists them in `variables`."""
    return list(getattr(getattr(optimizer, "_loss_scale", None), "_weights", {}).values())


def capture(optimizer: Any, model: Any) -> OptimizerState:
    # An optimizer that has taken no step holds only what its creator gave it. That is not saved,
    # since it may differ between the driver and the workers.
    trains = _trained_indices(optimizer, model) if int(optimizer.iterations.numpy()) else []
    kind, rate = describe(optimizer)
    return OptimizerState(
        kind=kind,
        trains=trains,
        values=[np.asarray(v.numpy()) for v in variables_of(optimizer)] if trains else [],
        learning_rate=rate,
    )


def describe(optimizer: Any) -> tuple[str, float | None]:
    """Returns the optimizer's class name, and its learning rate unless a schedule sets that."""
    rate = _rate_variable(optimizer)
    return type(optimizer).__name__, None if rate is None else float(rate.numpy())


def restore(optimizer: Any, model: Any, state: OptimizerState) -> None:
    """Loads the state, and creates the slots first. Raises ValueError for another optimizer's."""
    if not state.trains:
        return
    if state.kind != type(optimizer).__name__:
        raise ValueError(f"the optimizer was {state.kind}, and is {type(optimizer).__name__} here")
    if not _trained_indices(optimizer, model):
        weights = weights_of(model)
        # tf_keras's legacy optimizers have no public way to create their slots.
        build = getattr(_slot_owner(optimizer, model), "_create_all_weights", None)
        (build or _slot_owner(optimizer, model).build)([weights[index] for index in state.trains])
    variables = variables_of(optimizer)
    # The state may have been saved without the loss scale, which comes last.
    if len(state.values) == len(variables) - len(_loss_scale(optimizer)):
        variables = variables[: len(state.values)]
    assign(variables, state.values, f"variables in the optimizer {state.kind}")
    if (rate := _rate_variable(optimizer)) is not None and state.learning_rate is not None:
        rate.assign(state.learning_rate)


def assign(variables: list[Any], values: list[np.ndarray], role: str) -> None:
    """Assigns the values, or raises ValueError if they do not fit. `role` is for the message."""
    if len(variables) != len(values):
        raise ValueError(f"it has {len(values)} {role}, and this one has {len(variables)}")
    for variable, value in zip(variables, values, strict=True):
        if not tf.TensorShape(variable.shape).is_compatible_with(value.shape):
            name = getattr(variable, "path", variable.name)
            raise ValueError(f"{name} had the shape {value.shape}, and has {tuple(variable.shape)}")
        variable.assign(value)


def _trained_indices(optimizer: Any, model: Any) -> list[int]:
    """Returns the indices of the weights that have slots. Neither Keras has a public way to ask."""
    weights = weights_of(model)
    if is_keras_2(model):
        inner = _slot_owner(optimizer, model)
        keys = list(getattr(inner, "_index_dict", None) or getattr(inner, "_slots", ()))
        if not keys and hasattr(inner, "_slots") and int(inner.iterations):  # SGD has no slots.
            keys = [weight._unique_id for weight in model.trainable_weights]
        indices = {weight._unique_id: index for index, weight in enumerate(weights)}
    else:
        keys = [id(variable) for variable in optimizer._trainable_variables]
        indices = {id(weight): index for index, weight in enumerate(weights)}
    return [indices[key] for key in keys if key in indices]


def _slot_owner(optimizer: Any, model: Any) -> Any:
    """Returns the optimizer that holds the slots. In tf_keras, a loss scaler wraps it."""
    return getattr(optimizer, "inner_optimizer", optimizer) if is_keras_2(model) else optimizer


def _rate_variable(optimizer: Any) -> Any:
    """Returns the variable that holds the learning rate, or None if a schedule sets it."""
    schedule = getattr(optimizer, "_learning_rate", None)
    rate = optimizer.learning_rate
    return rate if hasattr(rate, "assign") and not callable(schedule) else None

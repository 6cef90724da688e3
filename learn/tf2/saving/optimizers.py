"""The state of a model's optimizers, in Keras 3 and in both generations of tf_keras's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from learn.tf2.adapters.library import is_keras_2, library_of, unique, weights_of


@dataclass(frozen=True)
class OptimizerState:
    kind: str
    trains: list[int]  # places among the model's weights; none before the first step
    values: list[np.ndarray]
    learning_rate: float | None  # None for a schedule. Callbacks change it.


def optimizers_of(model: Any) -> list[Any]:
    """The compiled one, then any others that a custom step keeps as the model's attributes."""
    members = [getattr(model, "optimizer", None)]
    for name, value in vars(model).items():
        if not name.startswith("__"):
            several = value.values() if isinstance(value, dict) else value
            members += several if isinstance(value, dict | list | tuple) else [value]
    return unique(m for m in members if library_of(m) and hasattr(m, "apply_gradients"))


def variables_of(optimizer: Any) -> list[Any]:
    variables = optimizer.variables
    return list(variables() if callable(variables) else variables) + _loss_scale(optimizer)


def _loss_scale(optimizer: Any) -> list[Any]:
    """tf_keras lists neither the scale nor its counter among the variables. Keras 3 does."""
    return list(getattr(getattr(optimizer, "_loss_scale", None), "_weights", {}).values())


def capture(optimizer: Any, model: Any) -> OptimizerState:
    # One that has taken no step holds only what its creator gave it, which may differ on workers.
    trains = _trained(optimizer, model) if int(optimizer.iterations.numpy()) else []
    kind, rate = describe(optimizer)
    return OptimizerState(
        kind=kind,
        trains=trains,
        values=[np.asarray(v.numpy()) for v in variables_of(optimizer)] if trains else [],
        learning_rate=rate,
    )


def describe(optimizer: Any) -> tuple[str, float | None]:
    rate = _rate(optimizer)
    return type(optimizer).__name__, None if rate is None else float(rate.numpy())


def restore(optimizer: Any, model: Any, state: OptimizerState) -> None:
    """Raises ValueError if the state is another optimizer's."""
    if not state.trains:
        return
    if state.kind != type(optimizer).__name__:
        raise ValueError(f"the optimizer was {state.kind}, and is {type(optimizer).__name__} here")
    if not _trained(optimizer, model):
        weights = weights_of(model)
        # tf_keras's legacy optimizers have no public way to create their slots.
        build = getattr(_inner(optimizer, model), "_create_all_weights", None)
        (build or _inner(optimizer, model).build)([weights[place] for place in state.trains])
    variables = variables_of(optimizer)
    if len(state.values) == len(variables) - len(_loss_scale(optimizer)):  # saved without it
        variables = variables[: len(state.values)]
    assign(variables, state.values, f"variables in the optimizer {state.kind}")
    if (rate := _rate(optimizer)) is not None and state.learning_rate is not None:
        rate.assign(state.learning_rate)


def assign(variables: list[Any], values: list[np.ndarray], role: str) -> None:
    if len(variables) != len(values):
        raise ValueError(f"it has {len(values)} {role}, and this one has {len(variables)}")
    for variable, value in zip(variables, values, strict=True):
        if not tf.TensorShape(variable.shape).is_compatible_with(value.shape):
            name = getattr(variable, "path", variable.name)
            raise ValueError(f"{name} had the shape {value.shape}, and has {tuple(variable.shape)}")
        variable.assign(value)


def _trained(optimizer: Any, model: Any) -> list[int]:
    """Which weights it has slots for. Neither Keras says so in public."""
    weights = weights_of(model)
    if is_keras_2(model):
        inner = _inner(optimizer, model)
        keys = list(getattr(inner, "_index_dict", None) or getattr(inner, "_slots", ()))
        if not keys and hasattr(inner, "_slots") and int(inner.iterations):  # SGD needs no slots
            keys = [weight._unique_id for weight in model.trainable_weights]
        places = {weight._unique_id: place for place, weight in enumerate(weights)}
    else:
        keys = [id(variable) for variable in optimizer._trainable_variables]
        places = {id(weight): place for place, weight in enumerate(weights)}
    return [places[key] for key in keys if key in places]


def _inner(optimizer: Any, model: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer) if is_keras_2(model) else optimizer


def _rate(optimizer: Any) -> Any:
    """The variable that holds the learning rate, if no schedule sets it."""
    schedule = getattr(optimizer, "_learning_rate", None)
    rate = optimizer.learning_rate
    return rate if hasattr(rate, "assign") and not callable(schedule) else None

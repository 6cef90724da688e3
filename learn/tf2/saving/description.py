"""Describes a Keras model and its optimizers, so that `resume=True` can compare two runs.

The driver uses this module as its `Describer` for Keras.
"""

from typing import Any

import numpy as np

from learn.serialization import Serialized
from learn.state.snapshot import Snapshot
from learn.tf2.adapters.library import weights_of
from learn.tf2.options import Options
from learn.tf2.runner import TFRunner
from learn.tf2.saving.checkpoint import state_of
from learn.tf2.saving.optimizers import optimizers_of
from learn.tf2.spec import KerasSpec


def opened(spec: Serialized[Serialized[KerasSpec]]) -> KerasSpec:
    return spec.open().open()


def code(spec: KerasSpec, options: Options) -> dict[str, Any]:
    """Returns the user's code that decides a fit's result, by name."""
    return {"the code of the model and its loss": (spec.model_creator, spec.compile_args_creator)}


def callbacks(options: Options) -> list[Any]:
    return list(options.callbacks)


def state(snapshot: Snapshot) -> dict[str, Any]:
    """Returns the snapshot's weights and optimizer state as plain values, for hashing.

    The hash of a dataclass would include the source of its module, and so change with any edit.
    """
    saved = state_of(snapshot)
    return vars(saved) | {"optimizers": [vars(optimizer) for optimizer in saved.optimizers]}


def parameters(runner: TFRunner) -> list[np.ndarray]:
    """Returns the model's weights. A subclassed model has none until it is called."""
    return [np.asarray(weight.numpy()) for weight in weights_of(runner.model)]


def optimizer_settings(runner: TFRunner) -> dict[str, Any]:
    """Returns the settings that the optimizers were created with, by name."""
    optimizers = optimizers_of(runner.model)
    settings: dict[str, Any] = {"the optimizer": [type(each).__name__ for each in optimizers]}
    for number, optimizer in enumerate(optimizers):
        owner = f"optimizer {number}" if number else "the optimizer"
        try:
            config = optimizer.get_config()
        except NotImplementedError:  # A schedule of the user's own need not have a config.
            continue
        settings |= {f"{owner}'s {key}": value for key, value in _without_names(config).items()}
    return settings


def has_ended_schedule(runner: TFRunner) -> bool:
    """Returns whether every optimizer has trained, and now has a learning rate of zero."""
    optimizers = optimizers_of(runner.model)
    return bool(optimizers) and all(map(_has_ended, optimizers))


def _has_ended(optimizer: Any) -> bool:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)  # if it scales the loss
    # The schedule is called where there is one, since tf_keras keeps the previous step's rate.
    schedule, steps = getattr(optimizer, "_learning_rate", None), optimizer.iterations
    if not callable(schedule):
        schedule = optimizer.learning_rate
    rate = schedule(steps) if callable(schedule) else schedule
    return bool(steps.numpy() > 0 and rate.numpy() <= 0)


def _without_names(config: dict[str, Any]) -> dict[str, Any]:
    """Drops the objects' names, which Keras numbers in the order of their creation."""
    return {
        key: _without_names(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != "name"
    }

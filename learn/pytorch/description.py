"""Describes a torch model and its optimizers in a form in which two runs can be compared."""

import inspect
from collections.abc import Iterator
from numbers import Real
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from learn.pytorch.loop import Options
from learn.pytorch.runner import TorchRunner
from learn.pytorch.spec import TorchSpec
from learn.pytorch.state import parts_of
from learn.shipping import Parcel
from learn.snapshot import Snapshot

# These choose how a step is computed, or list what it is computed on.
_NOT_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def opened(spec: Parcel[TorchSpec]) -> TorchSpec:
    return spec.open()


def code(spec: TorchSpec, options: Options) -> dict[str, Any]:
    """Returns the user's code that decides a fit's result, by name."""
    return {
        "the model's code": (spec.model, spec.operator),
        "the loss's code": (spec.loss, type(options.hooks.main)),
        "the optimizer's code": (spec.optimizer, spec.scheduler_creator),
        "the metrics": spec.metrics,
    }


def creates_weights(spec: TorchSpec) -> bool:
    """Returns False for a ready module, whose weights a program usually draws anew in each run."""
    return not isinstance(spec.model, nn.Module)


def state(snapshot: Snapshot) -> dict[str, Any]:
    return parts_of(snapshot)


def parameters(runner: TorchRunner) -> list[torch.Tensor]:
    """Returns the models' parameters, without the lazy ones, which have no shape yet."""
    return [p for p in nn.ModuleList(runner.models).parameters() if not nn.parameter.is_lazy(p)]


def optimizer_settings(runner: TorchRunner, *, is_trained: bool = False) -> dict[str, Any]:
    """Returns the settings that the optimizers and schedulers were created with, by name.

    With `is_trained`, a rate is left out if a scheduler has changed it and kept no first value.
    """
    found: dict[str, Any] = {
        "the optimizer": [type(optimizer).__name__ for optimizer in runner.optimizers],
        "the scheduler": [type(scheduler).__name__ for scheduler in runner.schedulers],
    }
    for number, optimizer in enumerate(runner.optimizers):
        owner = _numbered("optimizer", number)
        for place, group in enumerate(optimizer.param_groups):
            settings = {key: value for key, value in group.items() if key not in _NOT_SETTINGS}
            if "initial_lr" in settings:
                settings["lr"] = settings.pop("initial_lr")
            elif is_trained and runner.schedulers:
                settings.pop("lr", None)
            if "max_momentum" in settings:  # the scheduler cycles these
                settings.pop("momentum", None)
                settings.pop("betas", None)
            where = f" in parameter group {place}" if place else ""
            found |= {f"{owner}'s {key}{where}": value for key, value in settings.items()}
    for number, scheduler in enumerate(runner.schedulers):
        found |= dict(_scheduler_settings(_numbered("scheduler", number), scheduler))
    return {name: _plain(value) for name, value in found.items()}


def has_ended_schedule(runner: TorchRunner) -> bool:
    """Returns whether the schedulers have brought every learning rate down to zero."""
    groups = [group for optimizer in runner.optimizers for group in optimizer.param_groups]
    has_stepped = any(getattr(scheduler, "last_epoch", 0) > 0 for scheduler in runner.schedulers)
    return has_stepped and all(
        "initial_lr" in group and group["lr"] <= 1e-12 * group["initial_lr"] for group in groups
    )


def _scheduler_settings(owner: str, scheduler: Any) -> Iterator[tuple[str, Any]]:
    """Yields the arguments of the scheduler's constructor that it keeps as attributes."""
    attributes = {name.removeprefix("_"): value for name, value in vars(scheduler).items()}
    for name in inspect.signature(type(scheduler)).parameters.keys() & attributes.keys():
        value = attributes[name]
        if name == "schedulers":
            for place, inner in enumerate(value):
                yield from _scheduler_settings(f"{owner}'s schedulers[{place}]", inner)
        elif name != "last_epoch" and not isinstance(value, Optimizer) and not callable(value):
            yield f"{owner}'s {name}", value


def _numbered(noun: str, number: int) -> str:
    return f"{noun} {number}" if number else f"the {noun}"


def _plain(value: Any) -> Any:
    """Returns the value in JSON's types. Any other object is represented by its class."""
    if isinstance(value, bool | int | str | None):
        return value
    if isinstance(value, Real):
        return float(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else type(value).__name__

"""Describes a torch model and its optimizers, so that the driver can compare two runs."""

import inspect
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import torch
from torch import nn

from learn.pytorch.adapters.compiled import uncompile
from learn.pytorch.options import Options
from learn.pytorch.runner import TorchRunner
from learn.pytorch.saving.state_dicts import parts_of
from learn.pytorch.spec import TorchSpec
from learn.serialization import Serialized
from learn.state.snapshot import Snapshot

# These keys of a parameter group do not change what an optimizer computes.
_NOT_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
# torch's schedulers keep some of their arguments under these names.
_DERIVED_ARGUMENTS = ("max_lrs", "min_lrs", "total_size", "step_ratio", "schedule_phases")
_SCHEDULER_STATE = (
    *("optimizer", "base_lrs", "last_lr", "last_epoch", "step_count"),
    *("is_initial", "get_lr_called_within_step"),
)
# This describes the schedulers of a creator that waits for a fit to count the steps.
_DEFERRED = "one that is sized by config['steps_per_epoch'] or config['total_steps']"


def opened(spec: Serialized[TorchSpec]) -> TorchSpec:
    return spec.open()


def code(spec: TorchSpec, options: Options) -> dict[str, Any]:
    """Returns the user's code that decides a fit's result, by name. It may change `spec`."""
    # A compiled module holds the compiler's settings, which name this machine's paths and cores.
    model = uncompile(spec.model) if isinstance(spec.model, nn.Module) else spec.model
    # A run's settings also say "epoch" for the default, which may step by batch. An explicit
    # "epoch" is therefore recorded here.
    is_by_epoch = spec.scheduler_step == "epoch" and spec.scheduler_creator is not None
    return ({"scheduler_step_freq": "epoch"} if is_by_epoch else {}) | {
        "the model's code": (model, spec.operator),
        "the loss's code": (spec.loss, options.callbacks.main),
        "the optimizer's code": (spec.optimizer, spec.scheduler_creator),
        "the metrics": spec.metrics,
    }


def callbacks(options: Options) -> list[Any]:
    return list(options.callbacks)


def drawn_places(model: Any) -> set[int]:
    """Returns the indices of a model object's parameters that still have their random values.

    Unless the program seeds torch, those values differ in every process, while the job stays the
    same. torch counts the writes to each tensor: a layer's initialization writes once, and loading
    or training writes again.
    """
    parameters = _own_parameters([model]) if isinstance(model, nn.Module) else []
    return {index for index, parameter in enumerate(parameters) if parameter._version == 1}


def state(snapshot: Snapshot) -> dict[str, Any]:
    return parts_of(snapshot)


def parameters(runner: TorchRunner) -> list[torch.Tensor]:
    """Returns the models' parameters, and then their buffers."""
    buffers = nn.ModuleList(runner.models).buffers()
    return _own_parameters(runner.models) + [b for b in buffers if not nn.parameter.is_lazy(b)]


def _own_parameters(models: list[nn.Module]) -> list[torch.Tensor]:
    """Returns the models' parameters, without the lazy ones, which have no shape yet."""
    return [p for p in nn.ModuleList(models).parameters() if not nn.parameter.is_lazy(p)]


def optimizer_settings(runner: TorchRunner, *, is_trained: bool = False) -> dict[str, Any]:
    """Returns the settings that the optimizers and schedulers were created with, by name.

    With `is_trained`, a rate is left out if a scheduler has changed it and kept no first value.
    """
    found: dict[str, Any] = {
        "the optimizer": [type(optimizer).__name__ for optimizer in runner.optimizers],
        "the scheduler": [type(scheduler).__name__ for scheduler in runner.schedulers],
    }
    if runner.train_state.schedule.is_deferred:
        found["the scheduler"] = _DEFERRED
    for number, optimizer in enumerate(runner.optimizers):
        owner = _numbered("optimizer", number)
        for index, group in enumerate(optimizer.param_groups):
            settings = {key: value for key, value in group.items() if key not in _NOT_SETTINGS}
            if "initial_lr" in settings:
                settings["lr"] = settings.pop("initial_lr")
            elif is_trained and runner.schedulers:
                settings.pop("lr", None)
            if "max_momentum" in settings:  # The scheduler cycles these two.
                settings.pop("momentum", None)
                settings.pop("betas", None)
            where = f" in parameter group {index}" if index else ""
            found |= {f"{owner}'s {key}{where}": value for key, value in settings.items()}
    for number, scheduler in enumerate(runner.schedulers):
        found |= dict(_scheduler_settings(_numbered("scheduler", number), scheduler, is_trained))
    return {name: _plain(value) for name, value in found.items()}


def lacks_scheduler(settings: Mapping[str, Any] | None) -> bool:
    """Returns whether `optimizer_settings` made these while the schedulers were deferred."""
    return settings is not None and settings.get("the scheduler") == _DEFERRED


def settings_as_sized(new: TorchRunner, loaded: TorchRunner) -> dict[str, Any]:
    """Returns a new runner's `optimizer_settings`, given the step counts of a loaded one."""
    new.train_state.schedule.create_deferred(loaded.train_state.schedule.counts)
    return optimizer_settings(new)


def has_ended_schedule(runner: TorchRunner) -> bool:
    """Returns whether the schedulers have brought every learning rate down to zero."""
    groups = [group for optimizer in runner.optimizers for group in optimizer.param_groups]
    has_stepped = any(getattr(scheduler, "last_epoch", 0) > 0 for scheduler in runner.schedulers)
    return has_stepped and all(
        "initial_lr" in group and group["lr"] <= 1e-12 * group["initial_lr"] for group in groups
    )


def _scheduler_settings(owner: str, scheduler: Any, is_trained: bool) -> Iterator[tuple[str, Any]]:
    """Yields the scheduler's attributes. Of a trained one, only those that steps leave alone."""
    arguments = (*inspect.signature(type(scheduler)).parameters, *_DERIVED_ARGUMENTS)
    for attribute, value in vars(scheduler).items():
        name = attribute.removeprefix("_")
        if name == "schedulers":
            for index, inner in enumerate(value):
                yield from _scheduler_settings(f"{owner}'s schedulers[{index}]", inner, is_trained)
        elif name not in _SCHEDULER_STATE and (name in arguments or not is_trained):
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

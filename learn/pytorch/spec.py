"""What the user gave `from_torch`, and how each part of it is built."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from learn.creators import count_arguments, create, takes_exactly, unwrap_partial
from learn.errors import ArgumentError
from learn.pytorch.adapters import compiled
from learn.pytorch.adapters.operator import TrainingOperator
from learn.step_options import StepOptions


@dataclass(frozen=True, kw_only=True)
class TorchSpec:
    model: Any = None
    optimizer: Any = None
    loss: Any = None
    scheduler_creator: Any = None
    metrics: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    operator: type[TrainingOperator] | None = None
    scheduler_step: str | None = None  # "epoch", "batch" or "manual". None: as each one needs
    step_options: StepOptions = field(default_factory=StepOptions)
    use_tqdm: bool | None = None
    compilers: compiled.Compilers = ()  # of a ready model

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"compilers": compiled.compilers_of(self.model) or self.compilers}

    def check(self) -> None:
        """What can be told without calling anything."""
        for role in ("model", "optimizer", "loss", "scheduler_creator"):
            given = getattr(self, role)
            if not (given is None or callable(given) or isinstance(given, Optimizer)):
                raise ArgumentError(f"{role}= takes a function or a class, not {given!r}.")
        if isinstance(self.optimizer, Optimizer):
            self._check_ready_optimizer()
        elif self.optimizer is not None and not _is_optimizer_class(self.optimizer):
            count_arguments(self.optimizer, "optimizer=", "model", "config")
        if self.model is not None and not isinstance(self.model, nn.Module):
            count_arguments(self.model, "model=", "config")
        if self.scheduler_creator is not None:
            if self.optimizer is None:
                raise ArgumentError("scheduler_creator= needs optimizer= too.")
            count_arguments(self.scheduler_creator, "scheduler_creator=", "optimizer", "config")

    def _check_ready_optimizer(self) -> None:
        own = set(self.model.parameters()) if isinstance(self.model, nn.Module) else set()
        if own.isdisjoint(p for group in self.optimizer.param_groups for p in group["params"]):
            raise ArgumentError(
                "optimizer= is bound to other parameters than the model's. Pass a function: "
                "optimizer=lambda model, config: torch.optim.Adam(model.parameters())."
            )

    def build_models(self) -> list[nn.Module]:
        if self.model is None:
            raise ArgumentError(
                "This estimator has no model. Pass model= to from_torch, or load a file that was "
                "saved with entire=True."
            )
        made = self.model if isinstance(self.model, nn.Module) else self._create(self.model)
        if made is self.model:
            compiled.compile_again(made, self.compilers)
        # A container with no forward of its own stands for several models.
        return _several(list(made) if type(made) is nn.ModuleList else made, nn.Module, "model=")

    def build_optimizers(self, models: list[nn.Module]) -> list[Optimizer]:
        made = self.optimizer
        if made is None:
            return []
        if _is_optimizer_class(made):
            takes_rate = "lr" in self.config and "lr" not in getattr(made, "keywords", {})
            parameters = nn.ModuleList(models).parameters()
            made = made(parameters, **({"lr": self.config["lr"]} if takes_rate else {}))
        elif not isinstance(made, Optimizer):
            made = self._create(made, model=_one_or_all(models))
        return _several(made, Optimizer, "optimizer=")

    def build_schedulers(self, optimizers: list[Optimizer], config: dict[str, Any]) -> list[Any]:
        if self.scheduler_creator is None:
            return []
        made = create(self.scheduler_creator, optimizer=_one_or_all(optimizers), config=config)
        schedulers = list(made) if isinstance(made, list | tuple) else [made]
        if not all(hasattr(scheduler, "step") for scheduler in schedulers):
            raise ArgumentError(f"scheduler_creator= returned {made!r}, which is no scheduler.")
        return schedulers

    def build_loss(self) -> Any:
        loss = self.loss
        if loss is None or isinstance(loss, nn.Module):
            return loss
        is_class = isinstance(unwrap_partial(loss), type)
        if not is_class and any(takes_exactly(loss, count) for count in range(2, 9)):
            return loss  # a function of outputs and labels, not of the config
        made = self._create(loss)
        if made is None:
            raise ArgumentError("loss= returned None. Its function must return the loss.")
        return made

    def _create(self, creator: Any, **first: Any) -> Any:
        return create(creator, **first, config=self.config)


def _is_optimizer_class(creator: Any) -> bool:
    kind = unwrap_partial(creator)
    return isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)


def _one_or_all(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items


def _several(made: Any, kind: type, role: str) -> list[Any]:
    items = list(made) if isinstance(made, Iterable) and not isinstance(made, kind) else [made]
    if not items or not all(isinstance(item, kind) for item in items):
        raise ArgumentError(f"{role} must return a torch {kind.__name__}, and returned {made!r}.")
    return items

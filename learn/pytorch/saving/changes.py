"""Saves and restores what training changes in a model, a loss or an optimizer outside state dicts.

Only the differences from what the creators made are saved. A setting that training never touched
therefore keeps the value that the creators of the loading program give it.
"""

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from learn.pytorch.adapters.compiled import is_wrapper, plain_name
from learn.pytorch.saving.codec import CODEC
from learn.state.callback_state import is_traversable

# Encoded values by the keys of their slots. None stands for a value that was removed.
Changes = dict[str, bytes | None]

# What torch keeps in every module or optimizer. State dicts and other slots cover what matters.
_OF_MODULES = set(vars(nn.Module()))
_OF_OPTIMIZERS = {"state", "param_groups", "defaults", "_opt_called", "_numel_cache"}
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class ChangeTracker:
    """Remembers the models, the loss and the optimizers as the creators made them."""

    def __init__(
        self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer] = (), loss: Any = None
    ) -> None:
        self._models, self._optimizers, self._loss = list(models), list(optimizers), loss
        self._original = _encoded(self._slots())

    def capture(self) -> Changes:
        """Gives the values that differ from the original ones."""
        slots = self._slots()
        changes: Changes = {k: v for k, v in _encoded(slots).items() if v != self._original.get(k)}
        return changes | {key: None for key in self._original if key not in slots}

    @torch.no_grad()
    def restore(self, changes: Mapping[str, bytes | None]) -> None:
        """Gives every slot its value in `changes`, or else its original one.

        Keys that name nothing here are ignored, so that a model can be restored on its own.
        """
        wanted = self._original | {_plain_key(key): value for key, value in changes.items()}
        # Values are overwritten in place, since a callback may hold them. If two attributes share
        # one object and now need different values, the second round separates them.
        for in_place in (True, False):
            slots, holders = self._slots(), self._holders()
            present = _encoded(slots)
            # A slot that holds an object now cannot be compared, and is left alone.
            keys = [k for k in wanted | present if k in present or k not in slots]
            if not (keys := [key for key in keys if present.get(key) != wanted.get(key)]):
                return
            for key in keys:
                if (slot := slots.get(key) or _new_slot(key, holders)) is None:
                    continue
                if (content := wanted.get(key)) is None:
                    slot.remove()
                else:
                    slot.write(CODEC.loads(content), in_place)

    def _holders(self) -> dict[str, Any]:
        """Gives each object whose attributes are tracked, by a name that all processes share."""
        holders: dict[str, Any] = {}
        for number, model in enumerate(self._models):
            holders |= _layers_of(model, f"model {number}")
        if isinstance(self._loss, nn.Module):
            holders |= _layers_of(self._loss, "loss")
        elif hasattr(self._loss, "__dict__"):
            holders["loss"] = self._loss
        holders |= {f"optimizer {number}": x for number, x in enumerate(self._optimizers)}
        seen = set(map(id, holders.values()))
        for name, holder in list(holders.items()):
            for attribute, value in vars(holder).items():  # such as a transformer's config
                is_object = not isinstance(value, (dict, list, tuple, nn.Module, *_GENERATORS))
                if is_object and id(value) not in seen and is_traversable(value):
                    seen.add(id(value))
                    holders[f"{name}.{attribute}"] = value
        return holders

    def _slots(self) -> dict[str, "_Slot"]:
        holders, slots = self._holders(), dict[str, _Slot]()
        known: dict[str, torch.Tensor] = {}
        for name, holder in holders.items():
            slots |= {_key(name, *path): slot for *path, slot in _slots_of(name, holder)}
            if isinstance(holder, nn.Module):
                known |= holder.named_parameters(name, recurse=False)
        for number, optimizer in enumerate(self._optimizers):
            slots[_key(f"optimizer {number}", "groups", "")] = _Groups(optimizer, known)
            for place, parameter in enumerate(_others(optimizer, known)):
                slots[_key(f"optimizer {number}", "parameter", str(place))] = _Values(parameter)
        return slots


def split(changes: Changes) -> tuple[Changes, Changes]:
    """Separates the changes that affect a model's predictions from those that affect training."""
    paths = {key: json.loads(key) for key in changes}
    of_models = {
        key: changes[key]
        for key, (holder, kind, _) in paths.items()
        if holder.startswith("model") and kind != "requires_grad"
    }
    return of_models, {key: content for key, content in changes.items() if key not in of_models}


def _key(holder: str, kind: str, name: str) -> str:
    return json.dumps([holder, kind, name])


def _plain_key(key: str) -> str:
    """An older file of a compiled model has the wrappers in its layers' names."""
    holder, kind, name = json.loads(key)
    return _key(plain_name(holder), kind, name)


def _layers_of(root: nn.Module, prefix: str) -> dict[str, nn.Module]:
    """Gives the layers by the names that they have without `torch.compile`."""
    return {plain_name(n): x for n, x in root.named_modules(prefix=prefix) if not is_wrapper(x)}


def _encoded(slots: Mapping[str, "_Slot"]) -> dict[str, bytes]:
    """Leaves out the values that are not plain."""
    return {key: content for key, slot in slots.items() if (content := CODEC.dumps(slot.read()))}


def _slots_of(name: str, holder: Any) -> Iterator[tuple[str, str, "_Slot"]]:
    internal = _OF_OPTIMIZERS if isinstance(holder, Optimizer) else _OF_MODULES
    for attribute in [x for x in vars(holder) if x not in internal]:
        if isinstance(value := vars(holder)[attribute], _GENERATORS):
            yield "generator", attribute, _Generator(value)
        else:
            yield "attribute", attribute, _Item(vars(holder), attribute)
    if isinstance(holder, Optimizer):
        # Loading a state dict adds "differentiable".
        for setting in [x for x in holder.defaults if x != "differentiable"]:
            yield "default", setting, _Item(holder.defaults, setting)
    if isinstance(holder, nn.Module):
        in_state_dict = name.startswith("model")
        for attribute, parameter in holder.named_parameters(recurse=False):
            yield "requires_grad", attribute, _RequiresGrad(parameter)
            if not (in_state_dict or is_lazy(parameter)):
                yield "parameter", attribute, _Values(parameter)
        for attribute, _ in holder._buffers.items():  # a script module's is no dict
            yield "buffer", attribute, _Buffer(holder, attribute, in_state_dict)


def _new_slot(key: str, holders: Mapping[str, Any]) -> "_Slot | None":
    """Gives the slot for an attribute or a buffer that training has added."""
    name, kind, attribute = json.loads(key)
    if name in holders and kind == "attribute":
        return _Item(vars(holders[name]), attribute)
    if isinstance(holders.get(name), nn.Module) and kind == "buffer":
        return _Buffer(holders[name], attribute, name.startswith("model"))
    return None


def _others(optimizer: Optimizer, known: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """Gives the parameters that an optimizer has from neither the models nor the loss."""
    owned = set(known.values())
    return [p for group in optimizer.param_groups for p in group["params"] if p not in owned]


def _overwrite(old: Any, new: Any) -> bool:
    """Copies `new` into `old`, and says whether that was possible."""
    if type(old) is not type(new):
        return False
    if isinstance(old, dict | set):
        old.clear()
        old.update(new)
    elif isinstance(old, list):
        old[:] = new
    elif isinstance(old, torch.Tensor) and (old.shape, old.dtype) == (new.shape, new.dtype):
        if old.layout is not torch.strided or not old.is_contiguous() or old.is_inference():
            return False
        old.detach().copy_(new)
    else:
        return False
    return True


class _Slot:
    """A place that holds one value."""

    def read(self) -> Any:
        raise NotImplementedError

    def write(self, value: Any, in_place: bool) -> None:
        raise NotImplementedError

    def remove(self) -> None:
        """Does nothing for a place that always has a value."""


@dataclass
class _Item(_Slot):
    """An attribute, or a default setting of an optimizer."""

    members: dict[str, Any]
    name: str

    def read(self) -> Any:
        return self.members[self.name]

    def write(self, value: Any, in_place: bool) -> None:
        old = self.members.get(self.name)
        if not (in_place and _overwrite(old, value)):
            are_tensors = torch.is_tensor(old) and torch.is_tensor(value)
            self.members[self.name] = value.to(old.device) if are_tensors else value  # type: ignore[union-attr]

    def remove(self) -> None:
        del self.members[self.name]


@dataclass
class _Generator(_Slot):
    """The state of a random number generator."""

    generator: Any

    def read(self) -> Any:
        return CODEC.state_of(self.generator)

    def write(self, value: Any, in_place: bool) -> None:
        CODEC.set_state(self.generator, value)


@dataclass
class _RequiresGrad(_Slot):
    parameter: torch.Tensor

    def read(self) -> bool:
        return self.parameter.requires_grad

    def write(self, value: bool, in_place: bool) -> None:
        self.parameter.requires_grad = value


@dataclass
class _Values(_Slot):
    """A parameter that is in no model's state dict."""

    parameter: torch.Tensor

    def read(self) -> torch.Tensor:
        return self.parameter.detach()

    def write(self, value: torch.Tensor, in_place: bool) -> None:
        if not _overwrite(self.parameter.detach(), value):
            self.parameter.data = value.to(self.parameter.device)


@dataclass
class _Buffer(_Slot):
    """A buffer. If the state dict has its values, this has only its shape and type."""

    module: nn.Module
    name: str
    in_state_dict: bool  # whether the module's state dict is saved

    def read(self) -> Any:
        buffer = self.module._buffers[self.name]
        is_persistent = self.name not in self.module._non_persistent_buffers_set
        if buffer is None or is_lazy(buffer) or not (is_persistent and self.in_state_dict):
            return is_persistent, None, buffer
        return is_persistent, tuple(buffer.shape), torch.empty(0, dtype=buffer.dtype)

    def write(self, value: Any, in_place: bool) -> None:
        (is_persistent, shape, buffer), old = value, self.module._buffers.get(self.name)
        buffer = buffer if shape is None else buffer.new_zeros(shape)
        if in_place and _overwrite(old, buffer):
            buffer = old
        elif buffer is not None:
            neighbours = (old, *self.module.parameters(), *self.module.buffers(), buffer)
            buffer = buffer.to(next(x for x in neighbours if x is not None).device)
        self.module.register_buffer(self.name, buffer, is_persistent)

    def remove(self) -> None:
        delattr(self.module, self.name)


@dataclass
class _Groups(_Slot):
    """Which parameters are in each group of an optimizer. Its state dict has their settings."""

    optimizer: Optimizer
    known: Mapping[str, torch.Tensor]

    def read(self) -> list[list[str | None]]:
        names = {parameter: name for name, parameter in self.known.items()}
        return [[names.get(p) for p in group["params"]] for group in self.optimizer.param_groups]

    def write(self, value: list[list[str | None]], in_place: bool) -> None:
        # A callback's own parameter is missing outside the fit that added it. An empty tensor,
        # which gets no gradient, keeps its place.
        others = iter(_others(self.optimizer, self.known))
        present = {tuple(map(id, group["params"])): group for group in self.optimizer.param_groups}
        groups = []
        for names in value:
            members = [
                next(others, torch.empty(0)) if name is None else self.known[plain_name(name)]
                for name in names
            ]
            added = self.optimizer.defaults | {"params": members}
            groups.append(present.pop(tuple(map(id, members)), added))
        self.optimizer.param_groups[:] = groups

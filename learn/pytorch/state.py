"""Captures the state of a torch runner's models, optimizers and schedulers, and restores it."""

import io
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from learn.errors import CheckpointError
from learn.pytorch import devices, layout
from learn.snapshot import Snapshot

PARTS = ("models", "optimizers", "schedulers")
SINGLES = ("operator", "scaler")  # each is saved only if it has a state


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def parts_of(snapshot: Snapshot) -> dict[str, Any]:
    # Our own bytes. What came from a file has been through `read`.
    return torch.load(io.BytesIO(snapshot.state or b""), map_location="cpu", weights_only=False)


def capture(singles: Mapping[str, Any], **parts: list[Any]) -> bytes:
    states = {part: [x.state_dict() for x in objects] for part, objects in parts.items() if objects}
    states |= {name: s for name, x in singles.items() if (s := x.state_dict()) is not None}
    # For rebuilding workers only. After `load`, what is frozen is the creators' choice.
    return dumps(states | {"layout": layout.capture(parts["models"], parts["optimizers"])})


def restore(snapshot: Snapshot, singles: Mapping[str, Any], **parts: list[Any]) -> None:
    """Parts that either side lacks are left alone, so weights can be loaded on their own."""
    saved = {} if snapshot.state is None else parts_of(snapshot)
    if "layout" in saved:
        layout.restore(saved["layout"], parts["models"], parts.get("optimizers", []))
    for part, objects in parts.items():
        if not (objects and saved.get(part)):
            continue
        try:
            if len(objects) != len(saved[part]):
                raise ValueError(f"it has {len(saved[part])}, and this one makes {len(objects)}")
            for target, state in zip(objects, saved[part], strict=True):
                _load(target, state)
                _check_same_kind(target)
        except (RuntimeError, ValueError, KeyError, TypeError) as error:
            remedy = (
                "Build the estimator with the model that was saved."
                if part == "models"
                else "To take the weights alone: load_state_dict({'models': state['models']})."
            )
            raise CheckpointError(
                f"The saved {part} do not fit this estimator's: {error}\n{remedy}"
            ) from None
    for name in singles.keys() & saved.keys():
        device = next(nn.ModuleList(parts["models"]).parameters(), torch.empty(0)).device
        state = saved[name] if device.type == "cpu" else devices.moved(saved[name], device)
        singles[name].load_state_dict(state)


def _load(target: Any, state: Any) -> None:
    """An optimizer keeps its groups, which a callback may hold."""
    groups = getattr(target, "param_groups", None)
    target.load_state_dict(state)
    if isinstance(target, torch.optim.Optimizer) and groups is not None:
        for group, loaded in zip(groups, list(map(dict, target.param_groups)), strict=True):
            group.clear()
            group.update(loaded)
        vars(target)["param_groups"] = groups


def _check_same_kind(target: Any) -> None:
    """An optimizer loads another kind's state without complaint, and fails in its next step."""
    if isinstance(target, torch.optim.Optimizer):
        for group in target.param_groups:
            if missing := sorted(target.defaults.keys() - group.keys()):
                raise ValueError(f"{type(target).__name__} finds no setting for {missing}")

"""Steps optimizers that evaluate the loss again themselves, as LBFGS does."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from learn.pytorch.losses.step_info import StepInfo
from learn.pytorch.optim.clipping import clip_gradients
from learn.pytorch.strategy import Strategy


@functools.cache
def needs_closure(step: Callable[..., Any]) -> bool:
    """Returns whether the `step` method of an optimizer's class requires a closure."""
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def make_losses_global(
    optimizers: Iterable[Optimizer], strategy: Strategy, current_step: Callable[[], StepInfo]
) -> None:
    """Makes any closure that such an optimizer is given return the loss of the global batch.

    A line search decides by that value, so all workers must see the same one.
    """

    def global_loss(closure: Callable[[], Any]) -> torch.Tensor:
        loss, step_info = torch.as_tensor(closure()).detach(), current_step()
        weight = step_info.loss_weight
        sums = np.array([float(loss) * weight if weight else 0.0, weight])
        strategy.all_reduce_array(sums)
        return loss.new_tensor(sums[0] if step_info.is_sum or not sums[1] else sums[0] / sums[1])

    def wrap_closure(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) > 1 and callable(args[1]):
            return (args[0], functools.partial(global_loss, args[1]), *args[2:]), kwargs
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": functools.partial(global_loss, kwargs["closure"])}
        return None

    for optimizer in optimizers:
        if strategy.worker_info.size > 1 and needs_closure(type(optimizer).step):
            optimizer.register_step_pre_hook(wrap_closure)


def step_with_closure(
    optimizer: Optimizer,
    known_loss: torch.Tensor | None,
    recompute_loss: Callable[[], torch.Tensor],
    clip_grad_norm: float | None,
) -> None:
    """Steps the optimizer with a closure that calls `recompute_loss`.

    If the gradients are already those of `known_loss`, the first call of the closure returns that
    loss and computes nothing.
    """
    unused_loss = [] if known_loss is None else [known_loss]

    def closure() -> Any:
        if unused_loss:
            return unused_loss.pop().detach()
        with torch.enable_grad():
            loss = recompute_loss()
        if clip_grad_norm is not None:
            clip_gradients(clip_grad_norm, optimizer)
        return loss.detach()

    optimizer.step(closure)

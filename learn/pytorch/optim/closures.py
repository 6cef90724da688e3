"""Steps optimizers that evaluate the loss again themselves, as LBFGS does."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from learn.pytorch.losses.wrapper import Step
from learn.pytorch.optim import precision
from learn.pytorch.strategy import Strategy


@functools.cache
def needs_closure(step: Callable[..., Any]) -> bool:
    """`step` is the method of an optimizer's class."""
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def make_loss_global(optimizer: Optimizer, strategy: Strategy, step: Callable[[], Step]) -> None:
    """Makes any closure that the optimizer is given return the global batch's loss.

    A line search decides by that value, so all workers must see the same one.
    """

    def global_loss(closure: Callable[[], Any]) -> torch.Tensor:
        loss, share = torch.as_tensor(closure()).detach(), step()
        sums = np.array([float(loss) * share.weight if share.weight else 0.0, share.weight])
        strategy.all_reduce_array(sums)
        return loss.new_tensor(sums[0] if share.is_sum or not sums[1] else sums[0] / sums[1])

    def wrap(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) > 1 and callable(args[1]):
            return (args[0], functools.partial(global_loss, args[1]), *args[2:]), kwargs
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": functools.partial(global_loss, kwargs["closure"])}
        return None

    if strategy.worker_info.size > 1:
        optimizer.register_step_pre_hook(wrap)


def step_with_closure(
    optimizer: Optimizer,
    known_loss: torch.Tensor | None,
    evaluate: Callable[[], torch.Tensor],
    clip_grad_norm: float | None,
) -> None:
    """`known_loss` spares the first evaluation, where the gradients are already those of it."""
    known = [] if known_loss is None else [known_loss]

    def closure() -> Any:
        if known:
            return known.pop().detach()
        with torch.enable_grad():
            loss = evaluate()
        if clip_grad_norm is not None:
            precision.clip(clip_grad_norm, optimizer)
        return loss.detach()

    optimizer.step(closure)

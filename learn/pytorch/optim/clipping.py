"""Clips gradients for `clip_grad_norm=`.

Clipping is a hook on the optimizer, so it also applies when the user's own code calls `step()`.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer


def register_clipping(optimizers: Iterable[Optimizer], max_norm: float | None) -> None:
    """Makes each optimizer clip its gradients before every step, unless `max_norm` is None."""
    if max_norm is not None:
        for optimizer in optimizers:
            optimizer.register_step_pre_hook(partial(clip_gradients, max_norm))


def clip_gradients(max_norm: float, optimizer: Optimizer, *_: Any) -> None:
    """Does what `clip_grad_norm_` does, and also accepts sparse gradients."""
    gradients = []
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            gradients.append(parameter.grad.values())
        elif parameter.grad is not None:
            gradients.append(parameter.grad)
    if gradients:
        # A fused optimizer receives gradients that are still scaled, along with the scale.
        loss_scale = getattr(optimizer, "grad_scale", None)
        norm = nn.utils.get_total_norm(gradients) / (1 if loss_scale is None else loss_scale)
        scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for gradient in gradients:
            gradient.mul_(scale)

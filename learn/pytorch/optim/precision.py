"""Adds mixed precision to models and gradient clipping to optimizers.

Both are hooks, so they also apply when the user's own code calls the model or the optimizer.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

# This module is private, but libraries register their output classes with it, so it keeps them.
from torch.utils._pytree import tree_map_only

from learn.step_options import StepOptions

_HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def apply(
    step_options: StepOptions, models: Iterable[nn.Module], optimizers: Iterable[Optimizer]
) -> None:
    """Registers the hooks that `precision` and `clip_grad_norm` ask for."""
    for model in models if step_options.precision in _HALF_DTYPES else ():
        autocast = _Autocast(_HALF_DTYPES[step_options.precision])
        if model._compiled_call_impl is not None:
            # After `model.compile()`, torch would trace the hooks and fail.
            model._compiled_call_impl = partial(autocast.call, model, model._compiled_call_impl)
            continue
        model.register_forward_pre_hook(autocast.enter)
        model.register_forward_hook(autocast.leave, always_call=True)
    if step_options.clip_grad_norm is not None:
        for optimizer in optimizers:
            optimizer.register_step_pre_hook(partial(clip_gradients, step_options.clip_grad_norm))


def step_with_scaler(scaler: torch.amp.GradScaler, optimizers: Iterable[Optimizer]) -> None:
    """Steps the optimizers through the loss scaler.

    It skips an optimizer that has no gradients, such as that of a frozen backbone, because the
    scaler would raise.
    """
    active = [o for o in optimizers if any(p.grad is not None for p in _parameters(o))]
    for optimizer in active:
        scaler.step(optimizer)
    if active:
        scaler.update()


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class _Autocast:
    """Runs a model under autocast, and casts its outputs to float32 for the loss and metrics."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._open_contexts: list[torch.autocast] = []

    def call(self, model: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = None
        self.enter(model, args)
        try:
            output = run(*args, **kwargs)
        finally:
            output = self.leave(model, args, output)
        return output

    def enter(self, model: nn.Module, _: Any) -> None:
        device = next((p.device.type for p in model.parameters()), "cpu")
        self._open_contexts.append(torch.autocast(device, self._dtype).__enter__())

    def leave(self, model: nn.Module, _: Any, output: Any) -> Any:
        if self._open_contexts:
            self._open_contexts.pop().__exit__(None, None, None)
        return tree_map_only(torch.Tensor, self._to_float32, output)

    def _to_float32(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.dtype == self._dtype else tensor


def clip_gradients(max_norm: float, optimizer: Optimizer, *_: Any) -> None:
    """Does what `clip_grad_norm_` does, and also accepts sparse gradients."""
    gradients = []
    for parameter in _parameters(optimizer):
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

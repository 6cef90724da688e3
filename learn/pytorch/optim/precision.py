"""Runs a model in half precision and clips its gradients, whoever calls it or its optimizer."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

# Private, but it is where libraries register their output classes, which it then keeps.
from torch.utils._pytree import tree_map_only

from learn.step_options import StepOptions

_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def apply(
    step_options: StepOptions, models: Iterable[nn.Module], optimizers: Iterable[Optimizer]
) -> None:
    for model in models if step_options.precision in _TYPES else ():
        cast = _Autocast(_TYPES[step_options.precision])
        if model._compiled_call_impl is not None:  # model.compile() would trace the hooks, and fail
            model._compiled_call_impl = partial(cast.call, model, model._compiled_call_impl)
            continue
        model.register_forward_pre_hook(cast.enter)
        model.register_forward_hook(cast.leave, always_call=True)
    if step_options.clip_grad_norm is not None:
        for optimizer in optimizers:
            optimizer.register_step_pre_hook(partial(clip, step_options.clip_grad_norm))


def step_scaled(scaler: torch.amp.GradScaler, optimizers: Iterable[Optimizer]) -> None:
    """The scaler refuses an optimizer with no gradients, such as a frozen backbone's."""
    active = [o for o in optimizers if any(p.grad is not None for p in _parameters(o))]
    for optimizer in active:
        scaler.step(optimizer)
    if active:
        scaler.update()


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class _Autocast:
    """Round the model alone. Its outputs are widened, so losses and metrics are in float32."""

    def __init__(self, kind: torch.dtype) -> None:
        self._kind = kind
        self._entered: list[torch.autocast] = []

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
        self._entered.append(torch.autocast(device, self._kind).__enter__())

    def leave(self, model: nn.Module, _: Any, output: Any) -> Any:
        if self._entered:
            self._entered.pop().__exit__(None, None, None)
        return tree_map_only(torch.Tensor, self._widened, output)

    def _widened(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.dtype == self._kind else tensor


def clip(most: float, optimizer: Optimizer, *_: Any) -> None:
    """As clip_grad_norm_, which takes no sparse gradients."""
    gradients = []
    for parameter in _parameters(optimizer):
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            gradients.append(parameter.grad.values())
        elif parameter.grad is not None:
            gradients.append(parameter.grad)
    if gradients:
        # A fused optimizer is given scaled gradients, and the scale.
        loss_scale = getattr(optimizer, "grad_scale", None)
        norm = nn.utils.get_total_norm(gradients) / (1 if loss_scale is None else loss_scale)
        scale = (most / (norm + 1e-6)).clamp(max=1.0)
        for gradient in gradients:
            gradient.mul_(scale)

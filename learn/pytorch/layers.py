"""Makes stock layers behave on any share of a batch."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin

from learn.errors import ArgumentError
from learn.plan import derive_seed
from learn.pytorch.seeding import seeded

# The BatchNorm layers that have been given one value for each channel while training.
_HAD_LONE_VALUES: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Replica(nn.Module):
    """`runner.model` in training. As with DistributedDataParallel, the model is its `module`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        module = super().__getattr__("module")
        return module if name == "module" else getattr(module, name)


def _layers(models: Iterable[nn.Module]) -> Iterator[nn.Module]:
    return (layer for model in models for layer in model.modules())


@contextmanager
def tolerating_one_row(models: Iterable[nn.Module]) -> Iterator[None]:
    """BatchNorm raises on one value a channel. It uses its running statistics here instead."""
    with ExitStack() as undo:
        for layer in _layers(models):
            if isinstance(layer, _BatchNorm):
                undo.callback(layer.train, layer.training)
                undo.enter_context(layer.register_forward_pre_hook(_double_lone_value))
                undo.enter_context(layer.register_forward_hook(_drop_double))
        yield


def refuse_lone_values(models: Iterable[nn.Module]) -> None:
    """Called after an epoch in which no forward pass on any worker had more than one row."""
    if any(layer.training and layer in _HAD_LONE_VALUES for layer in _layers(models)):
        raise ArgumentError(
            "No worker gets more than one row a step, so BatchNorm cannot learn statistics from "
            "them. Use a batch_size of at least twice the number of workers, or use LayerNorm."
        )


class _Doubled(tuple):
    """Marks the arguments of a call whose row was repeated."""


def _double_lone_value(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    values = args[0]
    if values.ndim < 2 or values.numel() != values.shape[1]:
        return args
    if layer.training:
        _HAD_LONE_VALUES.add(layer)
    if layer.track_running_stats:
        layer.eval()
        return args
    return _Doubled([torch.cat([values, values])])  # with no statistics to use, it gives its bias


def _drop_double(layer: nn.Module, args: tuple[Any, ...], output: torch.Tensor) -> torch.Tensor:
    return output[:1] if isinstance(args, _Doubled) else output


@contextmanager
def keeping_buffers(models: Iterable[nn.Module]) -> Iterator[None]:
    """Undoes what a filler row does to running statistics."""
    saved = [
        (layer, name, buffer, buffer.clone())
        for layer in _layers(models)
        for name, buffer in layer.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    yield
    for layer, name, buffer, values in saved:
        if buffer.shape != values.shape:
            buffer = values
        elif buffer.is_sparse or not torch.equal(buffer, values):
            buffer.detach().copy_(values)  # in place, since a callback may hold the buffer
        setattr(layer, name, buffer)


@contextmanager
def after_lazy_layers(models: Iterable[nn.Module], action: Callable[[], None]) -> Iterator[None]:
    """Calls `action` when a lazy layer has got its weights, before they are first used."""

    def once(layer: nn.Module, _: Any) -> None:
        hooks.pop(layer).remove()
        action()

    lazy: list[nn.Module] = [x for x in _layers(models) if isinstance(x, LazyModuleMixin)]
    hooks = {layer: layer.register_forward_pre_hook(once) for layer in dict.fromkeys(lazy)}
    try:
        yield
    finally:
        for hook in hooks.values():
            hook.remove()


def seed_lazy_layers(models: Iterable[nn.Module], seed: int) -> None:
    """Lazy layers draw their weights in the first step, when each worker has its own generator."""
    for number, layer in enumerate(_layers(models)):
        if isinstance(layer, LazyModuleMixin) and layer.has_uninitialized_params():  # type: ignore[misc]
            layer.register_forward_pre_hook(partial(_draw, derive_seed(seed, number)), prepend=True)


def _draw(seed: int, layer: Any, args: tuple[Any, ...]) -> None:
    if isinstance(layer, LazyModuleMixin):  # it becomes an ordinary layer after its first call
        with seeded(seed):
            layer.initialize_parameters(*args)  # type: ignore[misc]

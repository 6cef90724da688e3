"""Supports lazy layers such as `nn.LazyLinear`, which create their weights in the first step."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from learn.data.plan import derive_seed
from learn.pytorch.seeding import seeded


def _layers(models: Iterable[nn.Module]) -> Iterator[nn.Module]:
    return (layer for model in models for layer in model.modules())


@contextmanager
def on_initialization(models: Iterable[nn.Module], action: Callable[[], None]) -> Iterator[None]:
    """Calls `action` each time a lazy layer has created its weights, before it first uses them."""

    def run_once(layer: nn.Module, _: Any) -> None:
        hooks.pop(layer).remove()
        action()

    lazy: list[nn.Module] = [x for x in _layers(models) if isinstance(x, LazyModuleMixin)]
    hooks = {layer: layer.register_forward_pre_hook(run_once) for layer in dict.fromkeys(lazy)}
    try:
        yield
    finally:
        for hook in hooks.values():
            hook.remove()


def seed_lazy_layers(models: Iterable[nn.Module], seed: int) -> None:
    """Makes lazy layers draw the same weights on every worker.

    They draw them in the first step, when each worker's generator has a different seed.
    """
    for number, layer in enumerate(_layers(models)):
        if isinstance(layer, LazyModuleMixin) and layer.has_uninitialized_params():  # type: ignore[misc]
            layer.register_forward_pre_hook(
                partial(_initialize, derive_seed(seed, number)), prepend=True
            )


def _initialize(seed: int, layer: Any, args: tuple[Any, ...]) -> None:
    if isinstance(layer, LazyModuleMixin):  # It is an ordinary layer after its first call.
        with seeded(seed):
            layer.initialize_parameters(*args)  # type: ignore[misc]

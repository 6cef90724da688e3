"""Wraps the model for training, and gives lazy layers the same weights on every worker."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from learn.data.plan import derive_seed
from learn.pytorch.seeding import seeded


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

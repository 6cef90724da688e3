"""Makes a model from `torch.compile` save, load and take its inputs as the plain model does.

`torch.compile(module)` returns a wrapper that holds the module as `_orig_mod`, which adds that name
to every key below it. Training calls the wrappers, and all else looks through them.
"""

import inspect
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from learn.errors import ArgumentError

_INNER = "_orig_mod"

# For each layer on which `compile()` was called, its name and torch's decorator that compiles it.
Compilers = tuple[tuple[str, Any], ...]


def is_wrapper(module: nn.Module) -> bool:
    # Not isinstance, since importing the wrapper's class would cost each scoring task seconds.
    return _INNER in module._modules


def inner(module: nn.Module) -> nn.Module:
    """Returns the module that `torch.compile` was given, or the module itself."""
    while is_wrapper(module):
        module = module.get_submodule(_INNER)
    return module


def plain_name(name: str) -> str:
    """Returns the name that a layer or a weight has in the plain model."""
    return ".".join(part for part in name.split(".") if part != _INNER)


def with_plain_keys(state: Any) -> Any:
    """Returns a compiled model's state dict as the plain model would have given it."""
    if not (isinstance(state, Mapping) and any(_INNER in str(key) for key in state)):
        return state
    plain: Any = OrderedDict((plain_name(key), value) for key, value in state.items())
    if hasattr(state, "_metadata"):  # the layers' versions, in which a module follows its wrapper
        plain._metadata = {plain_name(key): value for key, value in state._metadata.items()}
    return plain


def state_dict(model: nn.Module) -> dict[str, Any]:
    with _without_wrappers(model) as plain:
        return plain.state_dict()


def load_state_dict(model: nn.Module, state: Any) -> None:
    """Takes the state dict of the plain model, or of one that is compiled in any way."""
    with _without_wrappers(model) as plain:
        plain.load_state_dict(with_plain_keys(state))


def uncompile(model: nn.Module) -> nn.Module:
    """Takes all compilation out of the model, in place, and returns the plain model."""
    for parent, name, wrapper in _wrapped_children(model):
        parent._modules[name] = inner(wrapper)
    for layer in inner(model).modules():
        for mark in ("_compiled_call_impl", "_is_torch_compile"):
            vars(layer).pop(mark, None)
        for name, value in list(vars(layer).items()):  # as after self.f = torch.compile(self.f)
            if inspect.isfunction(value) and hasattr(value, "_torchdynamo_orig_callable"):
                vars(layer)[name] = value._torchdynamo_orig_callable
    return inner(model)


def compilers_of(model: Any) -> Compilers:
    """Returns what `module.compile()` has set in a ready model, which torch does not pickle."""
    layers = model.named_modules() if isinstance(model, nn.Module) else ()
    calls = ((name, vars(layer).get("_compiled_call_impl")) for name, layer in layers)
    found = (
        (name, inspect.getclosurevars(f).nonlocals) for name, f in calls if inspect.isfunction(f)
    )
    return tuple((name, variables["self"]) for name, variables in found if "self" in variables)


def compile_again(model: nn.Module, compilers: Compilers) -> None:
    for name, compiler in compilers:
        layer: Any = model.get_submodule(name)
        layer._compiled_call_impl = compiler(layer._call_impl)


def refuse_full_graph(error: Exception) -> None:
    """Raises in place of torch's error, if that is about a layer that the loop runs itself."""
    is_ours = any(
        f"<function {owner}." in str(error) for owner in ("BatchNormSync", "ForwardUpdates")
    )
    if is_ours and type(error).__module__.startswith("torch._dynamo"):
        raise ArgumentError(
            "torch.compile(fullgraph=True) cannot be used with this model. BatchNorm, "
            "Embedding(max_norm=) and InstanceNorm with running statistics are run outside the "
            "graph, so that they see the global batch. Leave out fullgraph=True."
        ) from error


@contextmanager
def _without_wrappers(model: nn.Module) -> Iterator[nn.Module]:
    wrapped = _wrapped_children(model)
    for parent, name, wrapper in wrapped:
        parent._modules[name] = inner(wrapper)
    try:
        yield inner(model)
    finally:
        for parent, name, wrapper in wrapped:
            parent._modules[name] = wrapper


def _wrapped_children(model: nn.Module) -> list[tuple[nn.Module, str, nn.Module]]:
    return [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent._modules.items()
        if child is not None and is_wrapper(child)
    ]

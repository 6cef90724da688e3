"""Changes Keras and TensorFlow objects for the length of a block.

Nothing is patched for good, so the model that a callback sees or that is saved is a plain one.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import tensorflow as tf

from learn.tf2.adapters.library import compiled_metrics, unique

_MISSING = object()


@contextmanager
def patch_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of a class, a module or an instance within the block.

    Unlike `unittest.mock.patch.object`, it bypasses an instance's `__setattr__`, in which Keras
    would start to track the value as a part of the model.
    """
    original = vars(owner).get(name, _MISSING)
    _set_attribute(owner, name, value)
    try:
        yield
    finally:
        _set_attribute(owner, name, original)


def _set_attribute(owner: Any, name: str, value: Any) -> None:
    if not isinstance(owner, type):
        if value is _MISSING:
            del vars(owner)[name]
        else:
            vars(owner)[name] = value
    elif value is _MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


@contextmanager
def patch_metric_updates(
    model: Any, applies_to: Callable[[Any], bool], wrap: Callable[[Any], Callable[..., Any]]
) -> Iterator[None]:
    """Replaces `update_state` with `wrap(metric)` in each metric for which `applies_to` is true.

    It covers the metrics that were given to `compile`, and those that the model holds itself.
    """
    compiled = compiled_metrics(model)
    with ExitStack() as stack:

        def patch_each(metrics: list[Any]) -> None:
            for metric in filter(applies_to, metrics):
                stack.enter_context(patch_attribute(metric, "update_state", wrap(metric)))

        @tf.autograph.experimental.do_not_convert
        def build(stock_build: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            stock_build(*args, **kwargs)
            patch_each(compiled.metrics)

        patch_each(unique([*model.metrics, *getattr(compiled, "metrics", [])]))
        if compiled is not None and not compiled.built:  # Keras creates them on their first use.
            stack.enter_context(patch_attribute(compiled, "build", partial(build, compiled.build)))
        yield


@contextmanager
def preserve_values(variables: Iterable[Any]) -> Iterator[None]:
    """Restores the values of these variables after the block."""
    before = [(variable, variable.numpy()) for variable in variables]
    yield
    for variable, value in before:
        variable.assign(value)

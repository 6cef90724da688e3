"""Wraps the `update_state` of a model's metrics for the length of a step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import tensorflow as tf

from learn.tf2.adapters.library import compiled_metrics, unique
from learn.tf2.adapters.patching import replaced


@contextmanager
def wrapped_updates(
    model: Any, is_wanted: Callable[[Any], bool], wrap: Callable[[Any], Callable[..., Any]]
) -> Iterator[None]:
    """Covers the compiled metrics and those that the model holds. `wrap` is given each metric."""
    compiled = compiled_metrics(model)
    with ExitStack() as stack:

        def wrap_each(metrics: list[Any]) -> None:
            for metric in filter(is_wanted, metrics):
                stack.enter_context(replaced(metric, "update_state", wrap(metric)))

        @tf.autograph.experimental.do_not_convert
        def build(stock_build: Callable[..., None], *args: Any, **named: Any) -> None:
            stock_build(*args, **named)
            wrap_each(compiled.metrics)

        wrap_each(unique([*model.metrics, *getattr(compiled, "metrics", [])]))
        if compiled is not None and not compiled.built:  # It makes its metrics on first use.
            stack.enter_context(replaced(compiled, "build", partial(build, compiled.build)))
        yield

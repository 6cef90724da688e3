"""Computes a loss that is not recognised on the global batch, within Keras's own steps."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from learn.tf2.adapters.library import keras_of
from learn.tf2.adapters.patching import replaced
from learn.tf2.distributed.global_batch import GlobalBatch
from learn.tf2.losses import recognition
from learn.tf2.seeding import LayerNoise


@contextmanager
def on_global_batch(
    model: Any, batch: GlobalBatch, noise: LayerNoise, metric_state: list[Any]
) -> Iterator[None]:
    """Is held round a stock train or test step.

    Each compiled loss is gathered for by itself, so the recognised ones beside it stay as they
    are. A `compute_loss` of the model's own is given the global batch in all its arguments.
    Either draws the same random numbers, such as sampled negatives, on every worker.
    """
    compute_loss, is_own = model.compute_loss, recognition.has_own_compute_loss(model)
    with_own_call = filter(recognition.has_own_call, recognition.compiled_losses(model))
    kinds = dict.fromkeys([keras_of(model).losses.Loss, *map(type, with_own_call)])
    enclosing: list[Any] = []

    def gathering(own_call: Callable[..., Any]) -> Callable[..., Any]:
        def call(loss: Any, *args: Any, **named: Any) -> Any:
            with ExitStack() as stack:
                if not enclosing and not recognition.is_recognised(loss):
                    args, named = stack.enter_context(batch.gathered((args, named)))
                    stack.enter_context(noise.shared())
                enclosing.append(loss)
                stack.callback(enclosing.pop)
                return own_call(loss, *args, **named)

        return call

    def compute(*args: Any, **named: Any) -> Any:
        with ExitStack() as stack:
            for kind in kinds:
                stack.enter_context(replaced(kind, "__call__", gathering(kind.__call__)))
            if is_own:
                whole = batch.gathered((args, named), metric_state=metric_state)
                args, named = stack.enter_context(whole)
                stack.enter_context(noise.shared())
            return compute_loss(*args, **named)

    with replaced(model, "compute_loss", compute):
        yield

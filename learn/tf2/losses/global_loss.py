"""Computes a loss on the global batch, if it is not known to be a mean or a sum over rows."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from learn.tf2.adapters.library import keras_of
from learn.tf2.adapters.patching import patch_attribute
from learn.tf2.distributed.global_batch import GlobalBatch
from learn.tf2.losses import recognition
from learn.tf2.seeding import RandomState


@contextmanager
def global_loss_scope(
    model: Any, batch: GlobalBatch, random_state: RandomState, metric_state: list[Any]
) -> Iterator[None]:
    """Patches `model.compute_loss` for one of Keras's own train or test steps.

    Each compiled loss gathers its own arguments, so a recognised loss beside it gathers nothing. A
    custom `compute_loss` gets the global batch in all its arguments. In both cases the loss draws
    the same random numbers, such as sampled negatives, on every worker.
    """
    compute_loss, is_custom = model.compute_loss, recognition.has_own_compute_loss(model)
    with_own_call = filter(recognition.has_own_call, recognition.compiled_losses(model))
    loss_types = dict.fromkeys([keras_of(model).losses.Loss, *map(type, with_own_call)])
    enclosing: list[Any] = []  # the losses that are being called, since one may call another

    def wrap_call(own_call: Callable[..., Any]) -> Callable[..., Any]:
        def call(loss: Any, *args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                if not enclosing and not recognition.is_recognised(loss):
                    args, kwargs = stack.enter_context(batch.gather_scope((args, kwargs)))
                    stack.enter_context(random_state.shared_scope())
                enclosing.append(loss)
                stack.callback(enclosing.pop)
                return own_call(loss, *args, **kwargs)

        return call

    def compute(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for loss_type in loss_types:
                stack.enter_context(
                    patch_attribute(loss_type, "__call__", wrap_call(loss_type.__call__))
                )
            if is_custom:
                scope = batch.gather_scope((args, kwargs), metric_state=metric_state)
                args, kwargs = stack.enter_context(scope)
                stack.enter_context(random_state.shared_scope())
            return compute_loss(*args, **kwargs)

    with patch_attribute(model, "compute_loss", compute):
        yield

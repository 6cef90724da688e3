"""Decides which losses and metrics can run on a worker's own rows, and which need all rows."""

from typing import Any

import tensorflow as tf

from learn.tf2.adapters.library import compiled_metrics, is_stock, keras_of, loss_name, overrides

# These stock losses combine the rows of a batch, unless they are given an axis to work along.
_WHOLE_BATCH_LOSSES = ("dice", "tversky", "circle")


def needs_global_batches(model: Any) -> bool:
    """Returns whether any compiled loss or metric has to see all the rows of a step."""
    compiled = compiled_metrics(model)
    user_metrics = [
        getattr(compiled, name, None) for name in ("_user_metrics", "_user_weighted_metrics")
    ]
    metrics = _flatten_and_resolve(model, [user_metrics, model.metrics])
    has_stock_step = not all(overrides(model, step) for step in ("train_step", "test_step"))
    has_loss = has_own_compute_loss(model) or not all(map(is_recognised, compiled_losses(model)))
    return (has_stock_step and has_loss) or any(map(is_function_metric, metrics))


def compiled_losses(model: Any) -> list[Any]:
    """Returns the names, functions and objects that `compile` was given as its loss."""
    return _flatten_and_resolve(model, getattr(model, "loss", None))


def has_own_compute_loss(model: Any) -> bool:
    """Returns whether the model overrides `compute_loss` without declaring it a mean over rows."""
    return overrides(model, "compute_loss") and declared_reduction(model.compute_loss) != "mean"


def is_recognised(loss: Any) -> bool:
    """Returns whether a loss is known to be a mean or a sum over rows."""
    if _is_stock(loss):
        return not combines_rows(loss) and getattr(loss, "reduction", "") not in ("none", None)
    if has_own_call(loss):  # It may do anything with the sum that Keras's __call__ returns.
        return declared_reduction(loss) == "mean"
    return declared_reduction(loss) is not None


def combines_rows(loss: Any) -> bool:
    """Returns whether this is a stock loss whose value for one row depends on the other rows."""
    if not _is_stock(loss):
        return False
    name = loss_name(getattr(loss, "fn", loss)).lower()
    default = None if name in _WHOLE_BATCH_LOSSES else -1
    return not {None, 0}.isdisjoint(
        tf.nest.flatten(getattr(loss, "_fn_kwargs", {}).get("axis", default))
    )


def declared_reduction(loss: Any) -> str | None:
    """Returns "mean" or "sum" if the user has declared it. Keras's defaults have other names."""
    holders = (getattr(loss, "fn", None), type(loss), loss)
    reductions = (getattr(holder, "reduction", None) for holder in holders)
    return next((r for r in reductions if isinstance(r, str) and r in ("mean", "sum")), None)


def has_own_call(loss: Any) -> bool:
    """Returns whether a subclass of Keras's Loss overrides `__call__`."""
    # This looks at the classes, since the method itself is patched during a step.
    owners = (kind for kind in type(loss).__mro__ if "__call__" in vars(kind))
    return _is_loss_object(loss) and not is_stock(next(owners))


def is_function_metric(metric: Any) -> bool:
    """Returns whether a metric is a function, bare or wrapped, that may combine a batch's rows."""
    if hasattr(metric, "update_state"):
        if not hasattr(metric, "_fn") or overrides(type(metric), "update_state"):
            return False
        metric = metric._fn
    return combines_rows(metric) if _is_stock(metric) else declared_reduction(metric) != "mean"


def _is_stock(loss: Any) -> bool:
    """Returns whether Keras's own code computes the loss, with no method overridden."""
    if _is_loss_object(loss):
        function = getattr(loss, "fn", type(loss).call)
        return is_stock(function) and not (overrides(type(loss), "call") or has_own_call(loss))
    return isinstance(loss, str) or is_stock(loss)


def _is_loss_object(loss: Any) -> bool:
    return any(is_stock(kind) and kind.__name__ == "Loss" for kind in type(loss).__mro__)


def _flatten_and_resolve(model: Any, nested: Any) -> list[Any]:
    """Flattens nested losses or metrics, and looks up the names that the user has registered."""
    registered = keras_of(model).utils.get_custom_objects()
    members = (registered.get(x, x) if isinstance(x, str) else x for x in tf.nest.flatten(nested))
    return [member for member in members if isinstance(member, str) or callable(member)]

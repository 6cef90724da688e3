"""Scales each worker's loss so that their mean, weighted by rows, is the global batch's loss.

A loss that is a mean over rows needs no change. One that is summed, masked or divided by its
weights is computed as a sum, and divided by this worker's part of the global denominator. A loss
that has been given the global batch needs no change either.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from learn.errors import ArgumentError
from learn.tf2.adapters.library import is_stock
from learn.tf2.adapters.patching import patch_attribute
from learn.tf2.distributed.exchange import GradientExchange
from learn.tf2.distributed.global_batch import GlobalBatch
from learn.tf2.losses.loss_graph import LossFacts, inspect_loss
from learn.tf2.losses.recognition import declared_reduction, is_recognised
from learn.tf2.metrics.logits import LogitsConverter, stock_activation

_SUM, _BY_WEIGHTS, _NO_REDUCTION = "sum", "mean_with_sample_weight", ("none", None)
# A model that runs eagerly calls its loss in every step, and each loss is inspected only once.
_FACTS_BY_LOSS = WeakKeyDictionary[Any, LossFacts]()


@contextmanager
def loss_wrapper_scope(
    loss_type: Any, exchange: GradientExchange, model: Any, batch: GlobalBatch
) -> Iterator[None]:
    """Wraps `Loss.__call__` for one step, which covers every Keras loss object, compiled or not.

    The wrapper also refuses a loss that broadcasts, and tells the model's metrics which outputs are
    logits.
    """
    stock_call, logits = loss_type.__call__, LogitsConverter()
    unweighted: list[str] = []  # the names of the losses that sample weights cannot apply to
    broadcasting: list[str] = []
    enclosing: list[Any] = []  # the losses that are being called, since one may call another

    def call(loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        reduction, row_losses = loss.reduction, loss.call
        # A sum inside the user's own loss stays as it is, because that loss may divide it.
        if enclosing and reduction == _SUM:
            return stock_call(loss, y_true, y_pred, sample_weight)
        denominators = []

        def observe(*args: Any) -> Any:
            """Stands in for `loss.call`, which returns the losses before Keras reduces them."""
            with patch_attribute(loss_type, "__call__", stock_call):
                facts = _facts_of(loss, row_losses, *args)
            logits.add(y_pred, facts.activation, batch.gathered_pairs)
            if facts.broadcasts:
                broadcasting.append(loss.name)
            values = row_losses(*args)
            if sample_weight is not None and _is_one_number(values):
                unweighted.append(loss.name)
            if not exchange.is_alone and not batch.is_gathered:
                # Keras does not reduce a single number, so only the user can say if it is a sum.
                actual_reduction = declared_reduction(loss) if _is_one_number(values) else reduction
                denominator = _denominator(
                    actual_reduction, values, y_pred, sample_weight, exchange
                )
                if denominator is not None:
                    denominators.append(denominator)
                    # Keras is made to sum, since its mean of a fully masked share may be NaN.
                    stack.enter_context(patch_attribute(loss, "reduction", _SUM))
            return values

        with ExitStack() as stack:
            enclosing.append(loss)
            stack.callback(enclosing.pop)
            stack.enter_context(patch_attribute(loss, "call", observe))
            if reduction == "mean":  # tf_keras knows it only by this other name.
                stack.enter_context(patch_attribute(loss, "reduction", "sum_over_batch_size"))
            value = stock_call(loss, y_true, y_pred, sample_weight)
        if denominators:
            value = tf.math.divide_no_nan(value, tf.cast(denominators[0], value.dtype))
        if denominators or is_recognised(loss):
            batch.mean_losses.append(value)
        return value

    with patch_attribute(loss_type, "__call__", call), logits.step_scope(model):
        yield
    # These are raised after the step, since AutoGraph would turn them into errors of its own.
    if broadcasting:
        raise ArgumentError(
            f"The loss {broadcasting[0]!r} combines tensors of shapes such as (rows,) and "
            "(rows, 1), which broadcast to (rows, rows). Give both the same shape, for example "
            "with tf.reshape(y_true, tf.shape(y_pred)). To compare all pairs of rows on purpose, "
            "write a[:, None] and b[None, :]."
        )
    if unweighted:
        raise ArgumentError(
            f"The loss {unweighted[0]!r} gives one number for the whole batch, so weight_col and "
            "class_weight cannot apply to its rows. Make it return a loss for each row."
        )


@tf.autograph.experimental.do_not_convert
def _facts_of(loss: Any, row_losses: Any, y_true: Any, y_pred: Any) -> LossFacts:
    """Returns what is known about a loss: from its settings if it is stock, or by tracing."""
    if is_stock(type(loss).call) and is_stock(getattr(loss, "fn", type(loss))):
        return LossFacts(activation=stock_activation(loss))
    if loss not in _FACTS_BY_LOSS:
        _FACTS_BY_LOSS[loss] = inspect_loss(row_losses, y_true, y_pred)
    return _FACTS_BY_LOSS[loss]


@tf.autograph.experimental.do_not_convert
def _denominator(
    reduction: str | None, values: Any, y_pred: Any, weights: Any, exchange: GradientExchange
) -> tf.Tensor | None:
    """Returns what to divide this worker's summed loss by, or None if Keras's mean is right."""
    if reduction == _SUM:
        return exchange.local_denominator(None)
    if reduction in _NO_REDUCTION or _is_one_number(values):
        return None
    if isinstance(values, tf.RaggedTensor):  # Keras takes the mean over all the rows' items.
        return exchange.local_denominator(tf.size(values.flat_values))
    masks = [getattr(tensor, "_keras_mask", None) for tensor in (y_pred, values)]
    factors = [mask for mask in masks if mask is not None]
    if reduction == _BY_WEIGHTS and weights is not None:
        factors.append(weights)
    if not factors:
        return None
    counted = _product(factors)
    if reduction == _BY_WEIGHTS:
        return exchange.local_denominator(tf.reduce_sum(counted))
    return exchange.local_denominator(
        tf.reduce_mean(counted) * tf.cast(tf.size(values), tf.float32)
    )


def _product(factors: list[Any]) -> tf.Tensor:
    """Multiplies masks and weights of different ranks, aligned on their first axis."""
    tensors = [tf.cast(factor, tf.float32) for factor in factors]
    rank = max(tensor.shape.rank for tensor in tensors)
    product = tf.ones(())
    for tensor in tensors:
        product *= tensor[(..., *[None] * (rank - tensor.shape.rank))]
    return product


def _is_one_number(values: Any) -> bool:
    return tf.is_tensor(values) and values.shape.rank == 0

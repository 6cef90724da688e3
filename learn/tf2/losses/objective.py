"""Makes the mean by rows of the workers' losses equal the loss of the global batch.

A loss that is a mean over rows does that already. One that is summed, masked or divided by its
weights is taken as a sum, and divided by this worker's part of the global denominator. A loss that
has been given the global batch needs neither.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from learn.errors import ArgumentError
from learn.tf2.adapters.library import is_stock
from learn.tf2.adapters.patching import replaced
from learn.tf2.distributed.exchange import Exchange
from learn.tf2.distributed.global_batch import GlobalBatch
from learn.tf2.losses.loss_graph import LossFacts, inspect_loss
from learn.tf2.losses.recognition import declared_reduction, is_recognised
from learn.tf2.metrics.logits import Logits, stock_activation

_SUM, _BY_WEIGHTS, _NONE = "sum", "mean_with_sample_weight", ("none", None)
# A model that runs eagerly calls its loss in every step, and each loss is inspected only once.
_INSPECTED = WeakKeyDictionary[Any, LossFacts]()


@contextmanager
def global_losses(
    loss_type: Any, exchange: Exchange, model: Any, batch: GlobalBatch
) -> Iterator[None]:
    """Held round a step. Covers every Keras loss object that it calls, compiled or not.

    It also refuses a loss that broadcasts, and tells the model's metrics which outputs are logits.
    """
    stock_call, logits = loss_type.__call__, Logits()
    unweighted: list[str] = []
    broadcasting: list[str] = []
    enclosing: list[Any] = []

    def call(loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        reduction, row_losses = loss.reduction, loss.call
        if enclosing and reduction == _SUM:  # a part of the user's own loss, which may divide it
            return stock_call(loss, y_true, y_pred, sample_weight)
        denominators = []

        def observe(*args: Any) -> Any:
            with replaced(loss_type, "__call__", stock_call):
                facts = _facts_of(loss, row_losses, *args)
            logits.add(y_pred, facts.activation, batch.outputs)
            if facts.broadcasts:
                broadcasting.append(loss.name)
            values = row_losses(*args)
            if sample_weight is not None and _is_one_number(values):
                unweighted.append(loss.name)
            if not exchange.is_alone and not batch.is_gathered:
                # Keras leaves a single number as it is, so only the user can say what it is.
                kind = declared_reduction(loss) if _is_one_number(values) else reduction
                found = _denominator(kind, values, y_pred, sample_weight, exchange)
                if found is not None:
                    denominators.append(found)
                    # Keras reads it next. Its own mean of a fully masked share may be NaN.
                    stack.enter_context(replaced(loss, "reduction", _SUM))
            return values

        with ExitStack() as stack:
            enclosing.append(loss)
            stack.callback(enclosing.pop)
            stack.enter_context(replaced(loss, "call", observe))
            if reduction == "mean":  # tf_keras knows it only by this other name.
                stack.enter_context(replaced(loss, "reduction", "sum_over_batch_size"))
            value = stock_call(loss, y_true, y_pred, sample_weight)
        if denominators:
            value = tf.math.divide_no_nan(value, tf.cast(denominators[0], value.dtype))
        if denominators or is_recognised(loss):
            batch.means.append(value)
        return value

    with replaced(loss_type, "__call__", call), logits.converted_for_metrics(model):
        yield
    # These are raised out here, since AutoGraph would turn them into errors of its own.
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
    if is_stock(type(loss).call) and is_stock(getattr(loss, "fn", type(loss))):
        return LossFacts(activation=stock_activation(loss))
    if loss not in _INSPECTED:
        _INSPECTED[loss] = inspect_loss(row_losses, y_true, y_pred)
    return _INSPECTED[loss]


@tf.autograph.experimental.do_not_convert
def _denominator(
    reduction: str | None, values: Any, y_pred: Any, weights: Any, exchange: Exchange
) -> tf.Tensor | None:
    """What to divide this worker's summed loss by. None where Keras's own reduction is right."""
    if reduction == _SUM:
        return exchange.spread(None)
    if reduction in _NONE or _is_one_number(values):
        return None
    if isinstance(values, tf.RaggedTensor):  # Keras takes the mean over all the rows' items.
        return exchange.spread(tf.size(values.flat_values))
    masks = [getattr(tensor, "_keras_mask", None) for tensor in (y_pred, values)]
    factors = [mask for mask in masks if mask is not None]
    if reduction == _BY_WEIGHTS and weights is not None:
        factors.append(weights)
    if not factors:
        return None
    counted = _product(factors)
    if reduction == _BY_WEIGHTS:
        return exchange.spread(tf.reduce_sum(counted))
    return exchange.spread(tf.reduce_mean(counted) * tf.cast(tf.size(values), tf.float32))


def _product(factors: list[Any]) -> tf.Tensor:
    """Lined up on the rows' axis."""
    tensors = [tf.cast(factor, tf.float32) for factor in factors]
    rank = max(tensor.shape.rank for tensor in tensors)
    product = tf.ones(())
    for tensor in tensors:
        product *= tensor[(..., *[None] * (rank - tensor.shape.rank))]
    return product


def _is_one_number(values: Any) -> bool:
    return tf.is_tensor(values) and values.shape.rank == 0

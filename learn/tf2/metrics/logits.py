"""Gives probabilities to the stock metrics that expect them, when the model outputs logits.

Keras hands the loss and the metrics the same tensor. With `from_logits=True` on the loss, its
binary accuracy, precision and recall therefore cut logits at 0.5, and its AUC clips them to [0, 1].
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import tensorflow as tf

from learn.tf2.adapters.library import is_stock, keras_of, loss_name, overrides
from learn.tf2.adapters.patching import patch_metric_updates
from learn.tf2.losses.loss_graph import VALUE_PRESERVING_OPS

Activation = Callable[[tf.Tensor], tf.Tensor]


def stock_activation(loss: Any) -> Activation | None:
    """If this stock loss takes logits, returns the function that makes probabilities of them."""
    name = loss_name(loss.fn) if is_stock(getattr(loss, "fn", None)) else ""
    if name in ("hinge", "squared_hinge"):  # Their decision boundary is at 0 too.
        return tf.sigmoid
    if not name or not getattr(loss, "_fn_kwargs", {}).get("from_logits"):
        return None
    return tf.sigmoid if "binary" in name else tf.nn.softmax


def outputs_logits(model: Any) -> bool:
    """Returns whether the model's one output goes to a stock loss that takes it as logits."""
    losses = tf.nest.flatten(getattr(model, "loss", None))
    takes_logits = len(losses) == 1 and stock_activation(losses[0]) is not None
    return takes_logits and last_activation(model) not in ("sigmoid", "softmax")


def last_activation(layer: Any) -> str:
    """Returns the name of the last layer's activation, in lower case.

    A subclassed model's layers are in no order, so for it the result is only the model's class
    name.
    """
    while isinstance(layer, keras_of(layer).Sequential) or getattr(layer, "outputs", None):
        layer = layer.layers[-1]
    return loss_name(getattr(layer, "activation", layer)).lower()


class LogitsConverter:
    """Records the tensors that one step's losses take as logits, and converts them for metrics."""

    def __init__(self) -> None:
        self._tensors: list[tuple[tf.Tensor, Activation]] = []

    @tf.autograph.experimental.do_not_convert
    def add(
        self, output: Any, activation: Activation | None, gathered_pairs: list[tuple[Any, Any]]
    ) -> None:
        """Records an output that a loss has been given, if the loss takes it as logits.

        A loss may get the global batch while the metrics get this worker's rows, so
        `gathered_pairs` is used to record both.
        """
        # After a final sigmoid or softmax the output is a probability, whatever from_logits says.
        if activation and isinstance(output, tf.Tensor) and not is_activated(output):
            local_outputs = [
                own for whole, own in gathered_pairs if _has_same_values(whole, output)
            ]
            self._tensors += [(tensor, activation) for tensor in (output, *local_outputs)]

    def step_scope(self, model: Any) -> AbstractContextManager[None]:
        """Patches the metrics that expect probabilities, for one step."""
        return patch_metric_updates(
            model, _expects_probabilities, lambda m: partial(self._update, m.update_state)
        )

    @tf.autograph.experimental.do_not_convert
    def _update(
        self, update: Callable[..., Any], y_true: Any, y_pred: Any, sample_weight: Any = None
    ) -> Any:
        for logits, activation in self._tensors:
            if isinstance(y_pred, tf.Tensor) and _has_same_values(logits, y_pred):
                mask = getattr(y_pred, "_keras_mask", None)
                # In half precision, every logit near 0 would become 0.5.
                y_pred = activation(
                    tf.cast(y_pred, tf.float32) if y_pred.dtype.size < 4 else y_pred
                )
                if mask is not None:
                    y_pred._keras_mask = mask
                break
        return update(y_true, y_pred, sample_weight=sample_weight)


def _expects_probabilities(metric: Any) -> bool:
    """Returns whether this is a stock metric that needs probabilities.

    A threshold of 0, or `from_logits=True`, shows that a metric was set up for logits.
    """
    if overrides(type(metric), "update_state"):
        return False
    settings = getattr(metric, "_fn_kwargs", {})
    if settings.get("from_logits") or getattr(metric, "_from_logits", False):
        return False
    if (function := getattr(metric, "_fn", None)) is not None:
        name = loss_name(function).lower() if is_stock(function) else ""
        if name in ("binary_accuracy", "binary_matches"):
            return bool(0 < settings.get("threshold", 0.5) < 1)
        return name.endswith("crossentropy") and hasattr(function, "__name__")
    thresholds = getattr(metric, "thresholds", None) or [getattr(metric, "threshold", None) or 0]
    return any(0 < threshold < 1 for threshold in thresholds)


def is_activated(output: tf.Tensor) -> bool:
    """Returns whether the tensor comes from a sigmoid or a softmax."""
    if hasattr(output, "_keras_logits"):
        return True
    return tf.is_symbolic_tensor(output) and _origin(output).op.type in ("Sigmoid", "Softmax")


def _has_same_values(first: tf.Tensor, second: tf.Tensor) -> bool:
    """Returns whether two tensors are the same, apart from their dtypes and shapes.

    Keras may cast a tensor or add an axis to it, for the loss and for the metrics separately.
    """
    if tf.is_symbolic_tensor(first) and tf.is_symbolic_tensor(second):
        return _origin(first) is _origin(second)
    flat = [tf.reshape(tf.cast(tensor, tf.float32), [-1]) for tensor in (first, second)]
    return len(flat[0]) == len(flat[1]) and bool(tf.reduce_all(flat[0] == flat[1]))


def _origin(tensor: tf.Tensor) -> tf.Tensor:
    """Returns the tensor from before any casts and reshapes."""
    while tensor.op.type in VALUE_PRESERVING_OPS:
        tensor = tensor.op.inputs[0]
    return tensor

"""An all-reduce for the forward pass, through which gradients flow back to every worker."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import tensorflow as tf

from learn.tf2.strategy import Strategy

_OUTSIDE_A_STEP = -1.0


class DifferentiableSum:
    """Sums a tensor over the workers that have rows. All ranks must call it together.

    The gradient exchange later multiplies each worker's gradients by its share of the rows. So the
    backward pass sums the incoming gradients with those weights, and divides by this worker's.
    """

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        # The weight is a variable, so that a graph can tell at run time whether it is in a step. A
        # tf.function of the user's keeps the graph that it traced in a step, and a callback may
        # later run that graph on one rank alone, where it must not wait for the others.
        self._weight = tf.Variable(_OUTSIDE_A_STEP, trainable=False)

    @contextmanager
    def weighted_by(self, weight: tf.Tensor) -> Iterator[None]:
        """Turns the all-reduce on within the block. A worker with no rows has the weight 0."""
        before = self._weight.read_value()
        self._weight.assign(weight)
        try:
            yield
        finally:
            self._weight.assign(before)

    def __call__(self, own: tf.Tensor) -> tf.Tensor:
        # A filler's values may be NaN, which an ordinary product with 0 would keep.
        return self._sum(tf.math.multiply_no_nan(own, tf.sign(self._factor(own.dtype))))

    def _factor(self, dtype: tf.DType) -> tf.Tensor:
        """Returns the weight, or 1 outside a step."""
        return tf.cast(tf.abs(self._weight), dtype)

    def _sum(self, tensor: tf.Tensor) -> tf.Tensor:
        def backward(gradient: tf.Tensor) -> tf.Tensor:
            weight = self._factor(tensor.dtype)
            weighted = tf.math.multiply_no_nan(tf.reshape(gradient, tensor.shape), weight)
            return tf.math.divide_no_nan(self._sum(weighted), weight)

        @tf.custom_gradient
        def operation(value: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            own, key = tf.stop_gradient(value), f"forward.{tensor.shape.num_elements()}"
            total = tf.cond(
                self._weight >= 0, lambda: self._strategy.all_reduce(own, key), lambda: own
            )
            return tf.ensure_shape(total, tensor.shape), backward

        return operation(tensor)

"""Gradient accumulation, which runs a train step as several micro-batches to save memory."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import tensorflow as tf

from learn.distributed.global_batch import RowOrder, split_for_accumulation
from learn.errors import ArgumentError
from learn.tf2.adapters.patching import patch_attribute
from learn.tf2.distributed.exchange import GradientExchange
from learn.tf2.strategy import Strategy


class GradientAccumulator(GradientExchange):
    """Stands in for the `GradientExchange` in each micro-batch, and sums the gradients locally.

    It intercepts the optimizer's `apply_gradients`. Its own `apply_gradients` ends the step with
    one all-reduce through the real exchange.
    """

    def __init__(
        self, strategy: Strategy, exchange: GradientExchange, model: Any, count: int
    ) -> None:
        super().__init__(strategy, "part", tf.Variable)
        # Even on one worker, a loss that is no mean over rows must call `local_denominator`, so
        # that it is refused.
        self.is_alone = False
        self._exchange, self._model, self._count = exchange, model, count
        self._sums: dict[int, tf.Variable] = {}  # of the gradients times rows, by the weight's id
        self._weights: list[Any] = []  # the weights that the last trace gave the optimizer
        self._has_denominator = False

    @contextmanager
    def step_scope(self, rows: tf.Tensor, wants_stop: tf.Tensor) -> Iterator[None]:
        self.rows.assign(rows)
        with patch_attribute(self._model.optimizer, "apply_gradients", self._accumulate):
            yield
        if self._has_denominator:
            raise ArgumentError(
                "accumulate_steps needs a loss that is a mean over rows, and this one is summed, "
                "masked or divided by its weights. Use a plain mean, or raise batch_size in place "
                "of accumulate_steps."
            )

    def any_wants_stop(self) -> tf.Tensor:
        return tf.constant(False)

    def local_denominator(self, denominator: tf.Tensor | None) -> tf.Tensor:
        self._has_denominator = True
        return tf.ones(())

    def apply_gradients(self, rows: tf.Tensor, wants_stop: tf.Tensor) -> tf.Tensor:
        """All-reduces and applies the summed gradients. Returns the result of the stop vote."""
        exchange, sums = self._exchange, [self._sums.get(id(w)) for w in self._weights]
        with exchange.step_scope(rows, wants_stop):
            means = [
                s if s is None else tf.math.divide_no_nan(s, tf.cast(rows, s.dtype)) for s in sums
            ]
            means = means if exchange.is_alone else exchange.reduce_gradients(means, self._weights)
        self._model.optimizer.apply_gradients(list(zip(means, self._weights, strict=True)))
        for total in self._sums.values():
            total.assign(tf.zeros_like(total))
        return exchange.any_wants_stop()

    def split(
        self, rows: int, order: RowOrder, step_rows: int, *, consecutive: bool
    ) -> list[tuple[slice, RowOrder]]:
        """Returns this worker's rows in each micro-batch, which may be none, and their order.

        All ranks must call it together, and they get the same number of micro-batches. With
        `consecutive`, those are runs of the global batch, whose full size is `step_rows`, so they
        do not depend on the workers. Otherwise each worker splits its own share evenly.
        """
        counts, rank = self._strategy.all_gather_objects(rows), self._strategy.worker_info.rank
        if consecutive:
            return split_for_accumulation(
                counts, order, rank, step_rows // self._count, self._count
            )
        count = min(sum(counts), self._count)
        bounds = pairwise(rows * number // count for number in range(count + 1))
        return [(slice(start, stop), order) for start, stop in bounds]

    @tf.autograph.experimental.do_not_convert
    def _accumulate(self, pairs: Iterable[tuple[Any, Any]], *_: Any, **__: Any) -> None:
        """Stands in for the optimizer's `apply_gradients`, and adds the gradients to the sums."""
        self._weights = []
        for gradient, weight in pairs:
            self._weights.append(weight)
            if gradient is None:
                continue
            if id(weight) not in self._sums:
                with tf.init_scope():
                    zeros = tf.zeros(weight.shape, gradient.dtype)
                    self._sums[id(weight)] = tf.Variable(zeros, trainable=False)
            rows = tf.cast(self.rows, gradient.dtype)
            weighted = tf.math.multiply_no_nan(tf.convert_to_tensor(gradient), rows)
            self._sums[id(weight)].assign_add(weighted)

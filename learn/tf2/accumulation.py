"""A train step that is run in parts, so that only one part's activations are held at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import tensorflow as tf

from learn.errors import ArgumentError
from learn.tf2.exchange import Exchange
from learn.tf2.patching import replaced
from learn.tf2.slicing import count_rows, sliced


class Parts(Exchange):
    """Stands in for the exchange in each part. It adds up what the optimizer would be given."""

    def __init__(self, exchange: Exchange, model: Any, count: int) -> None:
        super().__init__(exchange._strategy, "part", tf.Variable)
        self.is_alone = False  # so that losses which are no mean over rows come to `spread`
        self._exchange, self._model, self._count = exchange, model, count
        self._sums: dict[int, tf.Variable] = {}
        self._weights: list[Any] = []  # that the last trace gave the optimizer
        self._has_denominator = False

    @contextmanager
    def step(self, rows: tf.Tensor, wants_stop: tf.Tensor) -> Iterator[None]:
        self.rows.assign(rows)
        with replaced(self._model.optimizer, "apply_gradients", self._add):
            yield
        if self._has_denominator:
            raise ArgumentError(
                "accumulate_steps needs a loss that is a mean over rows, and this one is summed, "
                "masked or divided by its weights. Change it, or raise batch_size instead."
            )

    def stop_agreed(self) -> tf.Tensor:
        return tf.constant(False)

    def spread(self, denominator: tf.Tensor | None) -> tf.Tensor:
        self._has_denominator = True
        return tf.ones(())

    def apply(self, rows: tf.Tensor, wants_stop: tf.Tensor) -> tf.Tensor:
        """Ends the step. Gives whether any worker wants to stop."""
        exchange, sums = self._exchange, [self._sums.get(id(w)) for w in self._weights]
        with exchange.step(rows, wants_stop):
            means = [
                s if s is None else tf.math.divide_no_nan(s, tf.cast(rows, s.dtype)) for s in sums
            ]
            means = means if exchange.is_alone else exchange._shared(means, self._weights)
        self._model.optimizer.apply_gradients(list(zip(means, self._weights, strict=True)))
        for total in self._sums.values():
            total.assign(tf.zeros_like(total))
        return exchange.stop_agreed()

    def whole_step(self, part: Callable[..., Any], apply: Callable[..., Any]) -> Callable[..., Any]:
        def step(data: Any, rows: tf.Tensor, wants_stop: tf.Tensor) -> tuple[Any, tf.Tensor]:
            held = count_rows(data)
            count = min(held, self._count)
            for start, stop in pairwise(held * number // count for number in range(count + 1)):
                # A filler has a row, which counts as none.
                logs, _ = part(
                    sliced(data, slice(start, stop)), tf.minimum(rows, stop - start), rows
                )
            return logs, apply(rows, wants_stop)

        return step

    @tf.autograph.experimental.do_not_convert
    def _add(self, pairs: Iterable[tuple[Any, Any]], *_: Any, **__: Any) -> None:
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

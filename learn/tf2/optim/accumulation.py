"""A train step that is run in parts, so that only one part's activations are held at a time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import tensorflow as tf

from learn.distributed.global_batch import RowOrder, split_for_accumulation
from learn.errors import ArgumentError
from learn.tf2.adapters.patching import replaced
from learn.tf2.distributed.exchange import Exchange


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

    def cut(
        self, rows: int, order: RowOrder, step_rows: int, *, consecutive: bool
    ) -> list[tuple[slice, RowOrder]]:
        """Returns this worker's rows in each part, which may be none, and the part's order.

        All ranks must call it together, and they get the same number of parts. Consecutive parts
        are runs of the global batch, whose full size is `step_rows`, so they do not depend on the
        workers. Otherwise each worker cuts its own share evenly.
        """
        counts, rank = self._strategy.gather_objects(rows), self._strategy.worker_info.rank
        if consecutive:
            return split_for_accumulation(
                counts, order, rank, step_rows // self._count, self._count
            )
        count = min(sum(counts), self._count)
        bounds = pairwise(rows * number // count for number in range(count + 1))
        return [(slice(start, stop), order) for start, stop in bounds]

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

"""Weights and exchanges gradients as each backward pass ends, inside the step's graph.

So a custom `train_step` that clips them, or has two optimizers, sees those of the global batch.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from learn.errors import ArgumentError
from learn.tf2.adapters.patching import replaced
from learn.tf2.distributed.global_batch import GATHER
from learn.tf2.strategy import Strategy

_OWN_ROWS, _GLOBAL_BATCH = "own rows", "global batch"


class Exchange:
    """The collectives of one kind of step. The driver's wish to stop travels with them."""

    def __init__(self, strategy: Strategy, name: str, variable_type: type) -> None:
        self._strategy, self._name = strategy, name
        self._variable_types = (tf.Variable, variable_type)
        self.is_alone = strategy.worker_info.size == 1
        # Variables, since a step with a tf.function of its own cannot capture our graph's tensors.
        self.rows, self._wish, self._agreed = (tf.Variable(0.0, trainable=False) for _ in range(3))
        self._positions = itertools.count()
        self._carries_vote = self._is_in_backward = False

    @contextmanager
    def step(self, rows: tf.Tensor, wants_stop: tf.Tensor) -> Iterator[None]:
        self.rows.assign(rows)
        self._wish.assign(wants_stop)
        self._agreed.assign(0.0)
        self._positions = itertools.count()
        local_gradient = tf.GradientTape.gradient

        @tf.autograph.experimental.do_not_convert
        def gradient(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
            if self.is_alone or self._is_in_backward:  # the tape of a custom gradient
                return local_gradient(tape, target, sources, *args, **kwargs)
            with replaced(self, "_is_in_backward", True):
                gradients = local_gradient(tape, target, sources, *args, **kwargs)
            shared = self._shared(tf.nest.flatten(gradients), tf.nest.flatten(sources))
            return tf.nest.pack_sequence_as(gradients, shared)

        with replaced(tf.GradientTape, "gradient", gradient):
            yield

    def stop_agreed(self) -> tf.Tensor:
        """Asked when the step has ended. It costs a round trip only if the step made none."""
        if self._carries_vote:
            return self._agreed > 0
        return self._strategy.sum(tf.stack([self._wish]), self._key("stop"))[0] > 0

    def spread(self, denominator: tf.Tensor | None) -> tf.Tensor:
        """This worker's part, by rows, of the sum of every worker's denominator, or else of 1."""
        own = tf.cast(0.0 if denominator is None else denominator, tf.float32)
        counts = tf.stack([tf.where(self.rows > 0, own, 0.0), self.rows])
        total, rows = tf.unstack(self._strategy.sum(counts, self._key("loss")))
        return (1.0 if denominator is None else total) * self.rows / rows

    def _key(self, purpose: str) -> str:
        return f"{self._name}.{next(self._positions)}.{purpose}"

    def _shared(self, gradients: list[Any], sources: list[Any]) -> list[Any]:
        """A gradient by anything but a weight, as in a gradient penalty, belongs to its rows."""
        places = [
            place
            for place, source in enumerate(sources)
            if isinstance(source, self._variable_types) and gradients[place] is not None
        ]
        if tf.executing_eagerly():
            self._check_alike([(place, type(gradients[place]).__name__) for place in places])
        if not places:
            return gradients
        sparse = [place for place in places if isinstance(gradients[place], tf.IndexedSlices)]
        dense = [place for place in places if place not in sparse]
        # From the weights: a gradient's own shape may be unknown in one worker's trace.
        shapes = [tf.TensorShape(source.shape) for source in sources]
        means, share = self._mean([gradients[p] for p in dense], [shapes[p] for p in dense])
        shared = dict(zip(dense, means, strict=True))
        shared |= {place: self._joined(gradients[place], shapes[place], share) for place in sparse}
        return [shared.get(place, gradient) for place, gradient in enumerate(gradients)]

    def _mean(
        self, gradients: list[tf.Tensor], shapes: list[tf.TensorShape]
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        """The means, weighted by rows, in one round trip. Also this worker's share of the rows."""
        kind = tf.float64 if any(g.dtype == tf.float64 for g in gradients) else tf.float32
        rows, wish = tf.cast(self.rows, kind), tf.cast(self._wish, kind)
        sizes = [shape.num_elements() for shape in shapes]
        flat = [tf.reshape(tf.cast(g, kind), [n]) for g, n in zip(gradients, sizes, strict=True)]
        # A filler's gradient may be NaN, which an ordinary product with 0 would keep.
        weighted = tf.math.multiply_no_nan(tf.concat([*flat, tf.ones(1, kind)], 0), rows)
        summed = self._strategy.sum(tf.concat([weighted, [wish]], 0), self._key("gradients"))
        total = summed[-2]
        *parts, _, votes = tf.split(summed / total, [*sizes, 1, 1])
        self._agreed.assign(tf.cast(votes[0], tf.float32))
        self._carries_vote = True
        means = zip(parts, shapes, gradients, strict=True)
        return [tf.cast(tf.reshape(part, shape), g.dtype) for part, shape, g in means], rows / total

    def _joined(
        self, gradient: tf.IndexedSlices, shape: tf.TensorShape, share: tf.Tensor
    ) -> tf.IndexedSlices:
        """Stays sparse, since optimizers update only the rows that a sparse gradient names."""
        if len(lookups := _lookups_in(gradient)) > 1:
            joined = [self._joined(lookup, shape, share) for lookup in lookups]
            values = tf.concat([each.values for each in joined], 0)
            indices = tf.concat([each.indices for each in joined], 0)
            return tf.IndexedSlices(values, indices, gradient.dense_shape)
        count = tf.where(self.rows > 0, tf.size(gradient.indices), 0)
        indices = tf.ensure_shape(gradient.indices[:count], [None])
        values = tf.ensure_shape(gradient.values[:count], [None, *shape[1:]])
        values = self._strategy.gather(values * tf.cast(share, values.dtype), self._key("values"))
        indices = self._strategy.gather(indices, self._key("indices"))
        sources = {_OWN_ROWS} if tf.executing_eagerly() else _data_behind(gradient.indices)
        if not sources:
            values, indices = _once_each(values, indices, self._strategy.worker_info.size)
        elif sources == {_GLOBAL_BATCH}:
            values, indices = _one_copy(values, indices, gradient.indices)
        return tf.IndexedSlices(values, indices, gradient.dense_shape)

    def _check_alike(self, pattern: list[tuple[int, str]]) -> None:
        if any(other != pattern for other in self._strategy.gather_objects(pattern)):
            raise ArgumentError(
                "With run_eagerly=True, the model used different weights on different workers in "
                "one step, so they cannot be kept in step. Branch with tf.cond or tf.where, or "
                "train on one worker."
            )


def _lookups_in(gradient: tf.IndexedSlices) -> list[tf.IndexedSlices]:
    """Takes apart the gradient of a table that is looked up in several ways, as by a loss too."""
    if tf.executing_eagerly() or gradient.indices.op.type != "ConcatV2":
        return [gradient]
    indices = list(gradient.indices.op.inputs)[:-1]
    if all(_data_behind(part) == _data_behind(gradient.indices) for part in indices):
        return [gradient]
    values = tf.split(gradient.values, tf.stack([tf.size(part) for part in indices]))
    pairs = zip(values, indices, strict=True)
    return [tf.IndexedSlices(*pair, gradient.dense_shape) for pair in pairs]


def _data_behind(tensor: tf.Tensor) -> set[str]:
    """Says which data's values it depends on. Depending on their shapes does not count.

    Random numbers count as the global batch's, since a loss draws them alike on every worker.
    """
    state = {inner.op for outer, inner in tensor.graph.captures if not tf.is_symbolic_tensor(outer)}
    waiting, seen, found = [tensor.op], set(), set()
    while waiting:
        operation = waiting.pop()
        if "Random" in operation.type or operation.type.endswith("CandidateSampler"):
            found.add(_GLOBAL_BATCH)
        if operation.type == "Placeholder" and operation not in state:
            found.add(_OWN_ROWS)
        elif operation.type == "PyFunc" and GATHER in operation.name:
            found.add(_GLOBAL_BATCH)
        elif operation not in seen and operation.type not in ("Shape", "ShapeN", "Size", "Rank"):
            seen.add(operation)
            waiting += [source.op for source in operation.inputs]
    return found


def _one_copy(values: tf.Tensor, indices: tf.Tensor, own: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Adds up the copies of the slices that a loss has looked up for the whole global batch.

    Every worker with rows has sent one, unless a layer has drawn the positions at random.
    """
    copies = tf.size(indices) // tf.maximum(tf.size(own), 1)
    repeated = tf.tile(own, [copies])
    is_same = tf.reduce_all(repeated == indices[: tf.size(repeated)])
    places = tf.tile(tf.range(tf.size(own)), [copies])
    return tf.cond(
        is_same & (tf.size(repeated) == tf.size(indices)),
        lambda: (tf.math.unsorted_segment_sum(values, places, tf.size(own)), own),
        lambda: (values, indices),
    )


def _once_each(values: tf.Tensor, indices: tf.Tensor, workers: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Positions that are looked up once for a batch have a slice from each worker. Adds those up.

    One process has one slice for each, and Keras 3's Adam squares repeated slices apart.
    """
    distinct, places, counts = tf.unique_with_counts(indices)
    return tf.cond(
        tf.reduce_max(counts) <= workers,
        lambda: (tf.math.unsorted_segment_sum(values, places, tf.size(distinct)), distinct),
        lambda: (values, indices),
    )

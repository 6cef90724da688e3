"""Computes `add_loss` values and activity regularisers as they would be on the global batch.

Such a loss is only a tensor in the step's graph, so there is no function to call again on all rows.
Instead the graph is analysed to see how the tensor depends on the rows. A mean over rows is already
correct. For anything else, the ops that combine rows are repeated on values that are gathered from
all workers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from learn.errors import ArgumentError
from learn.tf2.adapters.library import keras_of, layers_of
from learn.tf2.adapters.patching import patch_attribute
from learn.tf2.distributed.global_batch import GlobalBatch
from learn.tf2.losses.loss_graph import VALUE_PRESERVING_OPS

_READS_SHAPE = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "L2Loss")
_ADDITIONS, _DIVISIONS = ("AddV2", "AddN", "Sub", "Pack"), ("RealDiv", "DivNoNan")
_MEAN, _SUM, _COUNT = "mean", "sum", "count"


@contextmanager
def added_losses_scope(model: Any, batch: GlobalBatch) -> Iterator[None]:
    """Patches `model.losses` for one of Keras's own train or test steps."""
    own_losses = type(model).losses.fget

    @tf.autograph.experimental.do_not_convert
    def losses(layer: Any) -> list[Any]:
        values = own_losses(layer)
        if layer is not model or tf.executing_eagerly() or not values:
            return values
        graph = _RowGraph(model, batch)
        is_exact = [
            not graph.depends_on_batch(loss) or graph.reduction_of(loss) == _MEAN for loss in values
        ]
        batch.gathers_added_losses |= not all(is_exact)
        pairs = zip(values, is_exact, strict=True)
        return [
            loss if exact or batch.is_alone else graph.recompute_globally(loss)
            for loss, exact in pairs
        ]

    with patch_attribute(type(model), "losses", property(losses)):
        yield


class _RowGraph:
    """Analyses how the tensors that have been traced so far depend on the batch's rows."""

    def __init__(self, model: Any, batch: GlobalBatch) -> None:
        self._batch, self._graph = batch, tf.compat.v1.get_default_graph()
        self._operations = self._graph.get_operations()  # in topological order
        self._mean_ops = {
            tensor.op for tensor in batch.mean_losses if tf.is_symbolic_tensor(tensor)
        }
        norm = keras_of(model).layers.BatchNormalization
        norms = tuple(layer.name for layer in layers_of(model) if isinstance(layer, norm))
        constants = {inner.op for _, inner in self._graph.captures}
        # The ops that depend on the batch in any way, those that depend on its values and not only
        # on its shape, and those whose result combines the values of several rows.
        self._batch_ops: set[tf.Operation] = set()
        self._value_ops: set[tf.Operation] = set()
        self._row_mixing_ops: set[tf.Operation] = set()
        for op in self._operations:
            sources = [tensor.op for tensor in op.inputs]
            is_input = op.type == "Placeholder" and op not in constants
            if is_input or not self._batch_ops.isdisjoint(sources):
                self._batch_ops.add(op)
            reads_values = op.type not in _READS_SHAPE and not self._value_ops.isdisjoint(sources)
            if is_input or reads_values:
                self._value_ops.add(op)
            is_norm = any(scope.startswith(norms) for scope in op.name.split("/"))
            mixes = (self._reduces_rows(op) or self._pairs_rows(op)) and not is_norm
            # An integer, such as the longest row's length, does not count as combining rows.
            mixes_floats = mixes and op.outputs[0].dtype.is_floating
            if mixes_floats or not self._row_mixing_ops.isdisjoint(sources):
                self._row_mixing_ops.add(op)

    def depends_on_batch(self, tensor: Any) -> bool:
        """Returns whether this is a graph tensor that depends on the batch."""
        return tf.is_symbolic_tensor(tensor) and tensor.op in self._batch_ops

    def reduction_of(self, tensor: tf.Tensor) -> str | None:
        """Returns whether the tensor is a mean over rows, a sum or their count, and else None."""
        op = tensor.op
        if self._is_per_row(tensor):
            return None
        if op not in self._batch_ops or op in self._mean_ops:
            return _MEAN
        if self._is_opaque(op):
            return None if op in self._row_mixing_ops else _MEAN
        if self._reduces_rows(op):
            return {"Mean": _MEAN, "Sum": _SUM, "L2Loss": _SUM}.get(op.type)
        if op.type == "StridedSlice" and op.inputs[0].op.type == "Shape":
            is_first = tensor.shape.rank == 0 and _is_zero(op.inputs[1])
            return _COUNT if is_first and self._is_per_row(op.inputs[0].op.inputs[0]) else None
        if op.type in (*VALUE_PRESERVING_OPS, "Neg", "Sum", "Mean"):
            return self.reduction_of(op.inputs[0])
        if op.type in _ADDITIONS:
            reductions = {self.reduction_of(term) for term in op.inputs if not _is_zero(term)}
            return reductions.pop() if len(reductions) == 1 else None
        if op.type in ("Mul", *_DIVISIONS):
            first, second = op.inputs
            if not self.depends_on_batch(second):
                return self.reduction_of(first)
            if op.type == "Mul":
                return None if self.depends_on_batch(first) else self.reduction_of(second)
            if (self.reduction_of(first), self.reduction_of(second)) == (_SUM, _COUNT):
                return _MEAN
        return None

    def recompute_globally(self, loss: tf.Tensor) -> tf.Tensor:
        """Adds ops that compute the value which the tensor would have in a single process."""
        needed, new_tensors = {loss.ref()}, dict[Any, tf.Tensor]()
        for op in reversed(self._operations):
            if any(t.ref() in needed and self._is_recomputed(t) for t in op.outputs):
                needed |= {tensor.ref() for tensor in op.inputs if self.depends_on_batch(tensor)}
        for op in self._operations:
            for tensor in (t for t in op.outputs if t.ref() in needed):
                if self._is_recomputed(tensor):
                    inputs = [new_tensors.get(source.ref(), source) for source in op.inputs]
                    new_tensors[tensor.ref()] = _copy_op(op, inputs)[tensor.value_index]
                else:
                    new_tensors[tensor.ref()] = self._gather_tensor(tensor)
        return new_tensors[loss.ref()]

    def _is_recomputed(self, tensor: tf.Tensor) -> bool:
        """Returns whether the tensor is computed again from its op's inputs, or else gathered."""
        op = tensor.op
        if self._is_per_row(tensor) or self._is_opaque(op):
            return False
        has_partials = op.type in ("Sum", "Mean", "L2Loss") and self._reduces_rows(op)
        is_shape = op.type in ("Shape", "Size") and self._is_per_row(op.inputs[0])
        return not (has_partials or is_shape)

    def _gather_tensor(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns the tensor's value for the global batch, by gathering it.

        Of a reduction, only each worker's result is gathered, so that little has to be sent.
        """
        op = tensor.op

        def gather(own: tf.Tensor) -> tf.Tensor:
            return self._batch.all_gather([own], _added_loss_error, any_rows=True)[0][0]

        def total(own: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(gather(own[None]), 0)

        if self._is_opaque(op) and op in self._row_mixing_ops and op not in self._mean_ops:
            raise self._batch.record_error(
                _added_loss_error(f"they pass through the operation {op.name!r}")
            )
        if _has_open_first_axis(tensor):
            return gather(tensor)
        if op.type == "Shape":
            return tf.concat([total(tensor[:1]), tensor[1:]], 0)
        if op.type in ("Sum", "L2Loss", "Size"):
            return total(tensor)
        count = tf.size(op.inputs[0]) if op.type == "Mean" else self._batch.own_rows
        counts = gather(tf.cast(count, tf.float32)[None])
        weights = tf.cast(counts / tf.reduce_sum(counts), tensor.dtype)
        return tf.reduce_sum(
            gather(tensor[None]) * tf.reshape(weights, [-1] + [1] * tensor.shape.rank), 0
        )

    def _is_per_row(self, tensor: tf.Tensor) -> bool:
        """Returns whether the tensor has values for each row that depend on that row alone."""
        is_own = tensor.op in self._value_ops and tensor.op not in self._row_mixing_ops
        return is_own and _has_open_first_axis(tensor)

    def _reduces_rows(self, op: tf.Operation) -> bool:
        if op.type not in _REDUCTIONS or not self._is_per_row(op.inputs[0]):
            return False
        axes = None if op.type == "L2Loss" else tf.get_static_value(op.inputs[1])
        return axes is None or 0 in axes or -(op.inputs[0].shape.rank or 0) in axes

    def _pairs_rows(self, op: tf.Operation) -> bool:
        """Returns whether the op makes a matrix of all pairs of rows, as in-batch negatives do."""
        is_product = op.type in ("MatMul", "BatchMatMulV2", "Einsum")
        if not (is_product and all(tensor.op in self._value_ops for tensor in op.inputs)):
            return False
        return op.outputs[0].shape.rank == 2 and op.outputs[0].shape.as_list() == [None, None]

    def _is_opaque(self, op: tf.Operation) -> bool:
        """Returns whether the op cannot be repeated. Its result is then taken for a mean."""
        if op in self._mean_ops or op.type in ("Placeholder", "IdentityN") or op.op_def.is_stateful:
            return True
        return any("func" in attribute.type for attribute in op.op_def.attr)


def _has_open_first_axis(tensor: tf.Tensor) -> bool:
    return tensor.shape.rank is None or (tensor.shape.rank > 0 and tensor.shape[0] is None)


def _is_zero(tensor: tf.Tensor) -> bool:
    value = tf.get_static_value(tensor)
    return value is not None and not value.any()


def _copy_op(op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """Adds a copy of the op with other inputs to the graph, and to the tapes that are recording."""
    dtypes = [tensor.dtype for tensor in op.outputs]
    outputs = op.graph.create_op(op.type, inputs, dtypes, attrs=dict(op.node_def.attr)).outputs
    attributes = [x for attr in op.op_def.attr for x in (attr.name, op.get_attr(attr.name))]
    tf.__internal__.record_gradient(op.type, inputs, tuple(attributes), outputs)
    for output, original in zip(outputs, op.outputs, strict=True):
        output.set_shape(original.shape)
    return outputs


def _added_loss_error(cause: str) -> ArgumentError:
    return ArgumentError(
        "A value given to add_loss is not a mean over rows, so it needs the rows of the whole "
        f"global batch, but {cause}. Make it a mean over rows, compute it in the compiled loss, or "
        "use one worker."
    )

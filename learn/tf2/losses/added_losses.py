"""Makes what layers pass to `add_loss`, and their activity regularisers, that of the global batch.

There is no function to call again on all rows, only a tensor in the step's graph. So the graph
tells how that tensor depends on the rows. A mean over them is right already. For anything else, the
operations that combine rows are repeated on values that are gathered from all workers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from learn.errors import ArgumentError
from learn.tf2.adapters.library import keras_of, layers_of
from learn.tf2.adapters.patching import replaced
from learn.tf2.distributed.global_batch import GlobalBatch
from learn.tf2.losses.loss_graph import KEEPS_VALUES

_READS_SHAPE = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "L2Loss")
_ADDITIONS, _DIVISIONS = ("AddV2", "AddN", "Sub", "Pack"), ("RealDiv", "DivNoNan")
_MEAN, _SUM, _COUNT = "mean", "sum", "count"


@contextmanager
def global_added_losses(model: Any, batch: GlobalBatch) -> Iterator[None]:
    """Is held round a stock train or test step, and changes what `model.losses` gives in it."""
    own_losses = type(model).losses.fget

    @tf.autograph.experimental.do_not_convert
    def losses(layer: Any) -> list[Any]:
        found = own_losses(layer)
        if layer is not model or tf.executing_eagerly() or not found:
            return found
        graph = _RowGraph(model, batch)
        is_right = [not graph.has(loss) or graph.form(loss) == _MEAN for loss in found]
        batch.gathers_added_losses |= not all(is_right)
        pairs = zip(found, is_right, strict=True)
        return [loss if right or batch.is_alone else graph.gathered(loss) for loss, right in pairs]

    with replaced(type(model), "losses", property(losses)):
        yield


class _RowGraph:
    """Says how the tensors that have been traced so far depend on the batch."""

    def __init__(self, model: Any, batch: GlobalBatch) -> None:
        self._batch, self._graph = batch, tf.compat.v1.get_default_graph()
        self._operations = self._graph.get_operations()  # each after those that it reads
        self._means = {tensor.op for tensor in batch.means if tf.is_symbolic_tensor(tensor)}
        norm = keras_of(model).layers.BatchNormalization
        norms = tuple(layer.name for layer in layers_of(model) if isinstance(layer, norm))
        constants = {inner.op for _, inner in self._graph.captures}
        # The operations that depend on the batch in any way, on its values, and on other rows.
        self._on_batch: set[tf.Operation] = set()
        self._on_values: set[tf.Operation] = set()
        self._mixed: set[tf.Operation] = set()
        for op in self._operations:
            sources = [tensor.op for tensor in op.inputs]
            is_input = op.type == "Placeholder" and op not in constants
            if is_input or not self._on_batch.isdisjoint(sources):
                self._on_batch.add(op)
            if is_input or (
                op.type not in _READS_SHAPE and not self._on_values.isdisjoint(sources)
            ):
                self._on_values.add(op)
            is_norm = any(scope.startswith(norms) for scope in op.name.split("/"))
            mixes = (self._reduces_rows(op) or self._pairs_rows(op)) and not is_norm
            # A whole number, such as the longest row's length, leaves the rows' values apart.
            if (mixes and op.outputs[0].dtype.is_floating) or not self._mixed.isdisjoint(sources):
                self._mixed.add(op)

    def has(self, tensor: Any) -> bool:
        """Says whether this is a tensor that depends on the batch."""
        return tf.is_symbolic_tensor(tensor) and tensor.op in self._on_batch

    def form(self, tensor: tf.Tensor) -> str | None:
        """Says whether it is a mean over the rows, a sum over them, their count, or else None."""
        op = tensor.op
        if self._is_by_rows(tensor):
            return None
        if op not in self._on_batch or op in self._means:
            return _MEAN
        if self._is_opaque(op):
            return None if op in self._mixed else _MEAN
        if self._reduces_rows(op):
            return {"Mean": _MEAN, "Sum": _SUM, "L2Loss": _SUM}.get(op.type)
        if op.type == "StridedSlice" and op.inputs[0].op.type == "Shape":
            is_first = tensor.shape.rank == 0 and _is_zero(op.inputs[1])
            return _COUNT if is_first and self._is_by_rows(op.inputs[0].op.inputs[0]) else None
        if op.type in (*KEEPS_VALUES, "Neg", "Sum", "Mean"):
            return self.form(op.inputs[0])
        if op.type in _ADDITIONS:
            forms = {self.form(term) for term in op.inputs if not _is_zero(term)}
            return forms.pop() if len(forms) == 1 else None
        if op.type in ("Mul", *_DIVISIONS):
            first, second = op.inputs
            if not self.has(second) or (op.type == "Mul" and not self.has(first)):
                return self.form(second if self.has(second) else first)
            if op.type != "Mul" and (self.form(first), self.form(second)) == (_SUM, _COUNT):
                return _MEAN
        return None

    def gathered(self, loss: tf.Tensor) -> tf.Tensor:
        """Returns the value that the tensor would have in one process."""
        needed, made = {loss.ref()}, dict[Any, tf.Tensor]()
        for op in reversed(self._operations):
            if any(t.ref() in needed and self._is_repeated(t) for t in op.outputs):
                needed |= {tensor.ref() for tensor in op.inputs if self.has(tensor)}
        for op in self._operations:
            for tensor in (t for t in op.outputs if t.ref() in needed):
                if self._is_repeated(tensor):
                    inputs = [made.get(given.ref(), given) for given in op.inputs]
                    made[tensor.ref()] = _repeated(op, inputs)[tensor.value_index]
                else:
                    made[tensor.ref()] = self._from_all_workers(tensor)
        return made[loss.ref()]

    def _is_repeated(self, tensor: tf.Tensor) -> bool:
        """Says whether it is computed again from its operation's inputs, and not gathered."""
        op = tensor.op
        if self._is_by_rows(tensor) or self._is_opaque(op):
            return False
        has_partials = op.type in ("Sum", "Mean", "L2Loss") and self._reduces_rows(op)
        is_shape = op.type in ("Shape", "Size") and self._is_by_rows(op.inputs[0])
        return not (has_partials or is_shape)

    def _from_all_workers(self, tensor: tf.Tensor) -> tf.Tensor:
        """A reduction is gathered after it has been done, so that little has to be sent."""
        op = tensor.op

        def gather(own: tf.Tensor) -> tf.Tensor:
            return self._batch.gather([own], _refusal, any_rows=True)[0][0]

        def total(own: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(gather(own[None]), 0)

        if self._is_opaque(op) and op in self._mixed and op not in self._means:
            raise self._batch.fail(_refusal(f"they pass through the operation {op.name!r}"))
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

    def _is_by_rows(self, tensor: tf.Tensor) -> bool:
        """Says whether it has values for each row, which depend on that row alone."""
        is_own = tensor.op in self._on_values and tensor.op not in self._mixed
        return is_own and _has_open_first_axis(tensor)

    def _reduces_rows(self, op: tf.Operation) -> bool:
        if op.type not in _REDUCTIONS or not self._is_by_rows(op.inputs[0]):
            return False
        axes = None if op.type == "L2Loss" else tf.get_static_value(op.inputs[1])
        return axes is None or 0 in axes or -(op.inputs[0].shape.rank or 0) in axes

    def _pairs_rows(self, op: tf.Operation) -> bool:
        """Says whether it makes a matrix of all pairs of rows, as in-batch negatives need."""
        is_product = op.type in ("MatMul", "BatchMatMulV2", "Einsum")
        if not (is_product and all(tensor.op in self._on_values for tensor in op.inputs)):
            return False
        return op.outputs[0].shape.rank == 2 and op.outputs[0].shape.as_list() == [None, None]

    def _is_opaque(self, op: tf.Operation) -> bool:
        """Says whether it cannot be repeated. A result that is not by rows is taken as a mean."""
        if op in self._means or op.type in ("Placeholder", "IdentityN") or op.op_def.is_stateful:
            return True
        return any("func" in attribute.type for attribute in op.op_def.attr)


def _has_open_first_axis(tensor: tf.Tensor) -> bool:
    return tensor.shape.rank is None or (tensor.shape.rank > 0 and tensor.shape[0] is None)


def _is_zero(tensor: tf.Tensor) -> bool:
    value = tf.get_static_value(tensor)
    return value is not None and not value.any()


def _repeated(op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """Adds the same operation on other inputs to the graph, and to the tapes that are recording."""
    dtypes = [tensor.dtype for tensor in op.outputs]
    outputs = op.graph.create_op(op.type, inputs, dtypes, attrs=dict(op.node_def.attr)).outputs
    attributes = [x for attr in op.op_def.attr for x in (attr.name, op.get_attr(attr.name))]
    tf.__internal__.record_gradient(op.type, inputs, tuple(attributes), outputs)
    for output, original in zip(outputs, op.outputs, strict=True):
        output.set_shape(original.shape)
    return outputs


def _refusal(cause: str) -> ArgumentError:
    return ArgumentError(
        "A value given to add_loss is not a mean over rows, so it needs the rows of the whole "
        f"global batch, but {cause}. Make it a mean over rows, compute it in the compiled loss, or "
        "use one worker."
    )

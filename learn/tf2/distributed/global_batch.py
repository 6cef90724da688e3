"""Gathers the workers' rows inside a step's graph, so that a function can see the global batch.

Every worker then computes the same value. The gradient exchange takes the mean of the workers'
gradients, weighted by rows, so a weight that the function reads directly counts once. The gradient
that flows back into a worker's own rows is multiplied by (global rows / own rows), so the same mean
also counts each row once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from learn.distributed.global_batch import RowOrder, gather_rows, global_batch_error
from learn.errors import InputError, PeerError
from learn.tf2.adapters.patching import patch_attribute
from learn.tf2.strategy import Strategy

ErrorFactory = Callable[[str], Exception]  # makes the error for tensors that cannot be gathered

GATHER_OP_NAME = "orca_global_batch"  # the name of the ops that give a graph the global batch
# Keras attaches these to an output, and its losses read them.
_MASK, _LOGITS = "_keras_mask", "_keras_logits"


@dataclass(frozen=True)
class _FallbackOrder(RowOrder):
    """The batch's row order if the workers' counts fit it, and otherwise rank order."""

    def positions(self, counts: Sequence[int]) -> list[range]:
        in_batch = super().positions(counts)
        fits = list(map(len, in_batch)) == list(counts)
        return in_batch if fits else RowOrder(interleaved=False).positions(counts)


class GlobalBatch:
    """Gives code inside a step the rows of all workers. All ranks must gather together.

    Attributes:
        order: Where each worker's rows stand in the batch. A graph reads it each time it runs.
        is_gathered: Whether the running code is inside `gather_scope`.
        own_rows: The number of this worker's rows in the step.
        rows: The number of rows that the running code sees, which is all inside `gather_scope`.
        mean_losses: The step's losses whose mean over the workers, weighted by rows, is already
            the loss of the global batch.
        gathers_added_losses: Whether a value given to `add_loss` has ever needed the global
            batch. It is set on a single worker too.
        gathered_pairs: Each float tensor that the step has gathered, with this worker's original.
    """

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self.is_alone = strategy.worker_info.size == 1
        self.order = RowOrder(interleaved=True)
        self.is_gathered = False
        self.own_rows: Any = None
        self.rows: Any = None
        self.mean_losses: list[Any] = []
        self.gathers_added_losses = False
        self.gathered_pairs: list[tuple[tf.Tensor, tf.Tensor]] = []
        self._error: Exception | None = None

    @contextmanager
    def step_scope(self, rows: tf.Variable) -> Iterator[None]:
        """Encloses one step, in which this worker has `rows` rows."""
        self.rows = self.own_rows = rows
        with patch_attribute(self, "gathered_pairs", []), patch_attribute(self, "mean_losses", []):
            yield

    @contextmanager
    def unwrapping_errors(self) -> Iterator[None]:
        """Re-raises the error from `record_error`, which TensorFlow has wrapped in its own type."""
        self._error = None
        try:
            yield
        except Exception:
            if self._error is None:
                raise
            raise self._error from None

    def record_error(self, error: Exception) -> Exception:
        """Records an error that is about to be raised within a step, and returns it."""
        self._error = self._error or error
        return error

    @contextmanager
    def gather_scope(
        self,
        nested: Any,
        *,
        metric_state: Sequence[Any] = (),
        refuse: ErrorFactory = global_batch_error,
        any_rows: bool = False,
    ) -> Iterator[Any]:
        """Yields `nested` with the rows of all workers in each of its tensors.

        On every worker, the block adds the whole batch to the variables in `metric_state`.
        Afterwards each worker keeps only its share of that. With `any_rows`, the first axis may be
        something other than the step's rows, such as their tokens.
        """
        if self.is_alone or self.is_gathered:
            with patch_attribute(self, "is_gathered", True):
                yield nested
            return
        own, rebuild = self.flatten(nested, refuse)
        whole, positions, rows = self.all_gather(own, refuse, any_rows=any_rows)
        self.gathered_pairs += [
            pair for pair in zip(whole, own, strict=True) if pair[1].dtype.is_floating
        ]
        before = [tf.identity(variable) for variable in metric_state]
        with patch_attribute(self, "is_gathered", True), patch_attribute(self, "rows", rows):
            yield rebuild(whole)
        for variable, start in zip(metric_state, before, strict=True):
            # An integer cannot be divided up, so the worker with the first row keeps it.
            part = (
                self.own_rows / rows if start.dtype.is_floating else tf.reduce_any(positions == 0)
            )
            variable.assign(start + (tf.identity(variable) - start) * tf.cast(part, start.dtype))

    def flatten(
        self, nested: Any, refuse: ErrorFactory
    ) -> tuple[list[tf.Tensor], Callable[..., Any]]:
        """Returns the flat tensors, and a function that puts others into the same structure.

        The masks and logits that Keras has attached to a tensor are included.
        """
        leaves, tensors = tf.nest.flatten(nested), list[tf.Tensor]()
        attached: dict[int, list[str]] = {}
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
                raise self.record_error(
                    refuse(f"it is given a {type(leaf).__name__}, which is not dense")
                )
            if isinstance(leaf, tf.Tensor):
                extras = {_MASK: getattr(leaf, _MASK, None), _LOGITS: _logits_of(leaf)}
                attached[index] = [name for name, extra in extras.items() if extra is not None]
                tensors += [leaf, *(extras[name] for name in attached[index])]

        def rebuild(others: Sequence[tf.Tensor]) -> Any:
            rebuilt, remaining = list(leaves), iter(others)
            for index, names in attached.items():
                rebuilt[index] = next(remaining)
                for name in names:
                    setattr(rebuilt[index], name, next(remaining))
            return tf.nest.pack_sequence_as(nested, rebuilt)

        return tensors, rebuild

    def call_python(
        self, function: Callable[..., Any], tensors: list[Any], dtypes: list[tf.DType]
    ) -> list[tf.Tensor]:
        """Adds an op that calls a function of NumPy arrays, and records the function's errors."""

        def call(*arrays: Any) -> Any:
            try:
                return function(*map(np.asarray, arrays))
            except (InputError, PeerError) as error:
                self.record_error(error)
                raise

        inputs = [tf.stop_gradient(tensor) for tensor in tensors]
        return tf.nest.flatten(
            tf.numpy_function(call, inputs, dtypes, stateful=True, name=GATHER_OP_NAME)
        )

    def all_gather(
        self, own: list[tf.Tensor], refuse: ErrorFactory, *, any_rows: bool
    ) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
        """Returns the gathered tensors, the positions of this worker's rows, and the row count."""
        dtypes = [*(tensor.dtype for tensor in own), tf.int64, tf.float32]
        gather = partial(self._gather_arrays, refuse, any_rows)
        collective = partial(self.call_python, gather, [self.own_rows, *own], dtypes)
        *whole, positions, rows = self._strategy.run_in_order(collective)
        positions, rows = tf.ensure_shape(positions, [None]), tf.ensure_shape(rows, [])
        for number, tensor in enumerate(own):
            whole[number].set_shape([None, *tensor.shape[1:]] if tensor.shape.rank else None)
            if tensor.dtype.is_floating:
                share = self.own_rows / rows
                whole[number] = _connect_gradient(whole[number], tensor, positions, share)
        return whole, positions, rows

    def _gather_arrays(
        self, refuse: ErrorFactory, any_rows: bool, own_rows: np.ndarray, *arrays: np.ndarray
    ) -> list[Any]:
        """The part of `all_gather` that runs in Python each time that the graph runs."""
        worker_info, order, count = self._strategy.worker_info, self.order, int(own_rows)
        counts: list[int] = []

        def gather(value: Any) -> list[Any]:
            by_rank = self._strategy.all_gather_objects((int(own_rows), value))
            rows, values = zip(*by_rank, strict=True)
            counts.extend(rows)
            return list(values)

        if any_rows:
            order = _FallbackOrder(order.interleaved, order.first_rank)
            count = len(arrays[0]) if count and arrays[0].ndim else count
        result = gather_rows(
            arrays, count, order, worker_info.rank, worker_info.size, gather, refuse=refuse
        )
        positions = (
            np.arange(result.rows, dtype=np.int64)[result.own] if count else np.zeros(0, np.int64)
        )
        return [*result.arrays, positions, np.float32(sum(counts))]


@tf.autograph.experimental.do_not_convert
def _connect_gradient(
    whole: tf.Tensor, own: tf.Tensor, positions: tf.Tensor, share: tf.Tensor
) -> tf.Tensor:
    """Returns `whole`, and passes its gradient in the rows at `positions` on to `own`."""

    @tf.custom_gradient
    def operation(value: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        def backward(gradient: tf.Tensor) -> tuple[None, tf.Tensor]:
            flat = tf.reshape(tf.gather(tf.convert_to_tensor(gradient), positions), [-1])
            flat *= tf.cast(tf.math.reciprocal_no_nan(share), flat.dtype)
            # A filler has no place in the batch, and gets zeros.
            flat = tf.pad(flat, [[0, tf.size(own) - tf.size(flat)]])
            return None, tf.ensure_shape(tf.reshape(flat, tf.shape(own)), own.shape)

        return tf.identity(value), backward

    return operation(whole, own)


def _logits_of(output: tf.Tensor) -> tf.Tensor | None:
    """Returns the input of a final sigmoid or softmax, which Keras's cross-entropies prefer."""
    if (logits := getattr(output, _LOGITS, None)) is not None:
        return logits
    if tf.is_symbolic_tensor(output) and output.op.type in ("Sigmoid", "Softmax"):
        return output.op.inputs[0]
    return None

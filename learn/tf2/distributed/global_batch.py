"""Gathers the workers' rows inside a step's graph, so that a function can see the global batch.

Every worker then computes the same value, and the gradient exchange takes a mean of the workers'
gradients that is weighted by rows. That counts a weight which the function uses directly once. The
gradient that flows back into a worker's own rows is multiplied by (global rows / own rows), so the
same mean counts each row once too.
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
from learn.tf2.adapters.patching import replaced
from learn.tf2.strategy import Strategy

Refuse = Callable[[str], Exception]

GATHER = "orca_global_batch"  # the name of the operations that hand a graph the global batch
# Keras attaches these to an output, and its losses read them.
_MASK, _LOGITS = "_keras_mask", "_keras_logits"


@dataclass(frozen=True)
class _AnyOrder(RowOrder):
    """The batch's order if the counts fit it, and otherwise that of the ranks."""

    def positions(self, counts: Sequence[int]) -> list[range]:
        places = super().positions(counts)
        fits = list(map(len, places)) == list(counts)
        return places if fits else RowOrder(interleaved=False).positions(counts)


class GlobalBatch:
    """The global batch of the step that is running. All ranks must gather from it together."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self.is_alone = strategy.worker_info.size == 1
        self.order = RowOrder(interleaved=True)  # A graph reads it each time that it runs.
        self.is_gathered = False  # True within a block that has been given the global batch.
        self.own_rows: Any = None
        self.rows: Any = None  # that the present code sees, which within such a block is all
        self.means: list[Any] = []  # losses whose mean over the workers, by rows, is the batch's
        self.gathers_added_losses = False  # whether any step has needed to, on one worker too
        self.outputs: list[tuple[tf.Tensor, tf.Tensor]] = []  # each gathered tensor, and its own
        self._error: Exception | None = None

    @contextmanager
    def step(self, rows: tf.Variable) -> Iterator[None]:
        """Is held round a step in which this worker has so many rows."""
        self.rows = self.own_rows = rows
        with replaced(self, "outputs", []), replaced(self, "means", []):
            yield

    @contextmanager
    def raising(self) -> Iterator[None]:
        """Raises an error from `fail` as it was, since TensorFlow wraps it in one of its own."""
        self._error = None
        try:
            yield
        except Exception:
            if self._error is None:
                raise
            raise self._error from None

    def fail(self, error: Exception) -> Exception:
        """Records an error that is about to be raised within a step, and returns it."""
        self._error = self._error or error
        return error

    @contextmanager
    def gathered(
        self,
        nested: Any,
        *,
        metric_state: Sequence[Any] = (),
        refuse: Refuse = global_batch_error,
        any_rows: bool = False,
    ) -> Iterator[Any]:
        """Gives the same structure, in which each tensor has the rows of all workers.

        Every worker's block adds the whole batch to the variables of `metric_state`, so each keeps
        only its share of that. With `any_rows`, the first axis may be something other than the
        step's rows, such as their tokens.
        """
        if self.is_alone or self.is_gathered:
            with replaced(self, "is_gathered", True):
                yield nested
            return
        own, rebuild = self.flatten(nested, refuse)
        whole, places, rows = self.gather(own, refuse, any_rows=any_rows)
        self.outputs += [pair for pair in zip(whole, own, strict=True) if pair[1].dtype.is_floating]
        before = [tf.identity(variable) for variable in metric_state]
        with replaced(self, "is_gathered", True), replaced(self, "rows", rows):
            yield rebuild(whole)
        for variable, start in zip(metric_state, before, strict=True):
            # Whole numbers cannot be shared out, so the worker with the first row keeps them.
            part = self.own_rows / rows if start.dtype.is_floating else tf.reduce_any(places == 0)
            variable.assign(start + (tf.identity(variable) - start) * tf.cast(part, start.dtype))

    def flatten(self, nested: Any, refuse: Refuse) -> tuple[list[tf.Tensor], Callable[..., Any]]:
        """Returns the tensors with their masks and logits, and a function that nests others so."""
        leaves, tensors = tf.nest.flatten(nested), list[tf.Tensor]()
        attached: dict[int, list[str]] = {}
        for place, leaf in enumerate(leaves):
            if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
                raise self.fail(refuse(f"it is given a {type(leaf).__name__}, which is not dense"))
            if isinstance(leaf, tf.Tensor):
                extras = {_MASK: getattr(leaf, _MASK, None), _LOGITS: _logits_of(leaf)}
                attached[place] = [name for name, extra in extras.items() if extra is not None]
                tensors += [leaf, *(extras[name] for name in attached[place])]

        def rebuild(others: Sequence[tf.Tensor]) -> Any:
            rebuilt, remaining = list(leaves), iter(others)
            for place, names in attached.items():
                rebuilt[place] = next(remaining)
                for name in names:
                    setattr(rebuilt[place], name, next(remaining))
            return tf.nest.pack_sequence_as(nested, rebuilt)

        return tensors, rebuild

    def call_python(
        self, function: Callable[..., Any], tensors: list[Any], dtypes: list[tf.DType]
    ) -> list[tf.Tensor]:
        """Has the step call a function of NumPy arrays. Use `raising` to get its errors."""

        def call(*arrays: Any) -> Any:
            try:
                return function(*map(np.asarray, arrays))
            except (InputError, PeerError) as error:
                self.fail(error)
                raise

        inputs = [tf.stop_gradient(tensor) for tensor in tensors]
        return tf.nest.flatten(tf.numpy_function(call, inputs, dtypes, stateful=True, name=GATHER))

    def gather(
        self, own: list[tf.Tensor], refuse: Refuse, *, any_rows: bool
    ) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
        """Returns the gathered tensors, the places of this worker's rows, and the batch's rows."""
        dtypes = [*(tensor.dtype for tensor in own), tf.int64, tf.float32]
        gather = partial(self._gather_arrays, refuse, any_rows)
        collective = partial(self.call_python, gather, [self.own_rows, *own], dtypes)
        *whole, places, rows = self._strategy.in_order(collective)
        places, rows = tf.ensure_shape(places, [None]), tf.ensure_shape(rows, [])
        for number, tensor in enumerate(own):
            whole[number].set_shape([None, *tensor.shape[1:]] if tensor.shape.rank else None)
            if tensor.dtype.is_floating:
                whole[number] = _differentiable(whole[number], tensor, places, self.own_rows / rows)
        return whole, places, rows

    def _gather_arrays(
        self, refuse: Refuse, any_rows: bool, own_rows: np.ndarray, *arrays: np.ndarray
    ) -> list[Any]:
        worker_info, order, count = self._strategy.worker_info, self.order, int(own_rows)
        counts: list[int] = []

        def gather(value: Any) -> list[Any]:
            rows, values = zip(*self._strategy.gather_objects((int(own_rows), value)), strict=True)
            counts.extend(rows)
            return list(values)

        if any_rows:
            order = _AnyOrder(order.interleaved, order.first_rank)
            count = len(arrays[0]) if count and arrays[0].ndim else count
        found = gather_rows(
            arrays, count, order, worker_info.rank, worker_info.size, gather, refuse=refuse
        )
        places = (
            np.arange(found.rows, dtype=np.int64)[found.own] if count else np.zeros(0, np.int64)
        )
        return [*found.arrays, places, np.float32(sum(counts))]


@tf.autograph.experimental.do_not_convert
def _differentiable(
    whole: tf.Tensor, own: tf.Tensor, places: tf.Tensor, share: tf.Tensor
) -> tf.Tensor:
    """Returns `whole`, whose gradient in the rows at `places` goes to `own`."""

    @tf.custom_gradient
    def operation(given: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        def backward(gradient: tf.Tensor) -> tuple[None, tf.Tensor]:
            flat = tf.reshape(tf.gather(tf.convert_to_tensor(gradient), places), [-1])
            flat *= tf.cast(tf.math.reciprocal_no_nan(share), flat.dtype)
            # A filler has no place in the batch, and gets zeros.
            flat = tf.pad(flat, [[0, tf.size(own) - tf.size(flat)]])
            return None, tf.ensure_shape(tf.reshape(flat, tf.shape(own)), own.shape)

        return tf.identity(given), backward

    return operation(whole, own)


def _logits_of(output: tf.Tensor) -> tf.Tensor | None:
    """Returns what a last sigmoid or softmax was given, which Keras's cross-entropies prefer."""
    if (logits := getattr(output, _LOGITS, None)) is not None:
        return logits
    if tf.is_symbolic_tensor(output) and output.op.type in ("Sigmoid", "Softmax"):
        return output.op.inputs[0]
    return None

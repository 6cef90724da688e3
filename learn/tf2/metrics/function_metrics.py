"""Runs the plain functions in `metrics=` on the global batch, and on all rows of an evaluation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from learn.errors import ArgumentError, DataError
from learn.metric_memory import MetricMemory
from learn.tf2.adapters.library import keras_of
from learn.tf2.adapters.patching import patch_attribute, patch_metric_updates
from learn.tf2.distributed.global_batch import GlobalBatch
from learn.tf2.losses.recognition import is_function_metric

_ADVICE = (
    'If the function is a mean over rows, give it the attribute reduction = "mean". Otherwise '
    "write it as a keras.metrics.Metric that keeps running sums."
)


@dataclass
class _StoredRows:
    """The labels and predictions that one function has been given during an evaluation."""

    metric: Any
    memory: MetricMemory
    rebuild: Callable[..., Any]  # turns a batch's flat arrays into (labels, predictions)
    batches: list[list[np.ndarray]] = field(default_factory=list)
    gives_one_number: bool = True


class FunctionMetrics:
    """Runs the metrics that are plain functions. All ranks must update them together.

    Each step calls a function on the global batch. If it returns one number for each batch of an
    evaluation, it is called once more at the end, on all rows, and that value is the result.
    """

    def __init__(self, model: Any, batch: GlobalBatch) -> None:
        self._model, self._batch = model, batch
        self._stored: dict[int, _StoredRows] | None = None  # by the metric's id, in an evaluation
        self._steps: int | None = None
        self.calls_python = False  # whether the test step does, so that XLA cannot compile it

    @contextmanager
    def step_scope(self, *, stores_rows: bool) -> Iterator[None]:
        """Patches the function metrics for one step. A test step also stores its rows."""

        def wrap(metric: Any) -> Callable[..., Any]:
            return partial(self._update, metric, metric.update_state, stores_rows)

        with patch_metric_updates(self._model, is_function_metric, wrap):
            yield

    @contextmanager
    def evaluation_scope(self, steps: int | None) -> Iterator[None]:
        """Encloses one evaluation of `steps` batches, and frees the stored rows at its end."""
        with patch_attribute(self, "_stored", {}), patch_attribute(self, "_steps", steps):
            yield

    def finish(self) -> None:
        """Sets each function's metric to its value for all rows, which is the same on all ranks."""
        for stored in (self._stored or {}).values():
            if stored.gives_one_number:
                _update_with_all_rows(stored)

    def _update(
        self,
        metric: Any,
        update: Callable[..., Any],
        stores_rows: bool,
        y_true: Any,
        y_pred: Any,
        sample_weight: Any = None,
    ) -> None:
        """Stands in for `update_state`, and calls it with the global batch."""
        mean, refuse = keras_of(self._model).metrics.Mean, partial(_metric_error, metric.name)
        update_mean, results = mean.update_state, []

        def observe(mean_metric: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
            results.append(values)
            return update_mean(mean_metric, values, *args, **kwargs)

        own, state = (y_true, y_pred, sample_weight), metric.variables
        with ExitStack() as stack:
            scope = self._batch.gather_scope(own, metric_state=state, refuse=refuse, any_rows=True)
            y_true, y_pred, sample_weight = stack.enter_context(scope)
            stack.enter_context(patch_attribute(mean, "update_state", observe))
            update(y_true, y_pred, sample_weight=sample_weight)
        if stores_rows:
            self._add_store_op(metric, (y_true, y_pred), results[-1])

    @tf.autograph.experimental.do_not_convert
    def _add_store_op(self, metric: Any, batch: tuple[Any, Any], values: Any) -> None:
        """Adds an op that passes the global batch to `_store_rows` each time the step runs."""
        shape = tf.TensorShape(getattr(values, "shape", ()))
        if tf.is_symbolic_tensor(values) and shape.rank is not None and shape.num_elements() != 1:
            return  # It has a value for each row, and Keras's mean of those is right.
        tensors, rebuild = self._batch.flatten(batch, partial(_metric_error, metric.name))
        self.calls_python = True
        store = partial(self._store_rows, metric, rebuild)
        self._batch.call_python(store, [tf.size(values), *tensors], [])

    def _store_rows(
        self, metric: Any, rebuild: Callable[..., Any], size: np.ndarray, *arrays: np.ndarray
    ) -> list[Any]:
        if self._stored is None:  # A callback has run the user's tf.function outside an evaluation.
            return []
        stored = self._stored.setdefault(
            id(metric), _StoredRows(metric, MetricMemory(1, self._steps), rebuild)
        )
        stored.gives_one_number &= bool(size == 1)
        if stored.gives_one_number:
            copies = [np.array(array, ndmin=1) for array in arrays]  # TensorFlow reuses its memory.
            stored.memory.add(metric.name, sum(a.nbytes for a in copies), len(copies[0]))
            stored.batches.append(copies)
        return []


def _update_with_all_rows(stored: _StoredRows) -> None:
    """Sets the metric to the function's value for all the stored rows.

    Sequences whose length differs between batches are not padded. Their tokens are concatenated
    instead. That is right only if the function does not care which row a token is in, so it is
    called with one token in each row and with all tokens in one row, and the results must agree.
    """

    def result(arrays: Sequence[np.ndarray]) -> Any:
        stored.metric.reset_state()
        stored.metric.update_state(*stored.rebuild([tf.convert_to_tensor(a) for a in arrays]))
        return stored.metric.result()

    columns = list(zip(*stored.batches, strict=True))
    if all(len({array.shape[1:] for array in column}) == 1 for column in columns):
        result([np.concatenate(column) for column in columns])
        return
    has_tokens = all(len({array.shape[:2] for array in batch}) == 1 for batch in stored.batches)
    if has_tokens and all(len({array.shape[2:] for array in column}) == 1 for column in columns):
        tokens = [np.concatenate([a.reshape(-1, *a.shape[2:]) for a in c]) for c in columns]
        apart, together = result([a[:, None] for a in tokens]), result([a[None] for a in tokens])
        if np.allclose(apart, together, rtol=1e-4, equal_nan=True):
            return
    raise DataError(
        f"The metric {stored.metric.name!r} is a function of all rows, but their lengths differ "
        f"between batches, and orca never pads them. Pad every batch to one length. {_ADVICE}"
    )


def _metric_error(metric: str, cause: str) -> ArgumentError:
    return ArgumentError(
        f"The metric {metric!r} is a function, so it is computed on the whole global batch, but "
        f"{cause}. {_ADVICE}"
    )

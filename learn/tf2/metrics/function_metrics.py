"""Gives a plain function among the metrics the global batch, and all the rows of an evaluation."""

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
from learn.tf2.adapters.patching import replaced
from learn.tf2.distributed.global_batch import GlobalBatch
from learn.tf2.losses.recognition import is_function_metric
from learn.tf2.metrics.metric_updates import wrapped_updates

_ADVICE = (
    'If the function is a mean over rows, give it the attribute reduction = "mean". Otherwise '
    "write it as a keras.metrics.Metric that keeps running sums."
)


@dataclass
class _Kept:
    """What one function has been given during a pass, by global batch."""

    metric: Any
    memory: MetricMemory
    rebuild: Callable[..., Any]  # makes the labels and the predictions of a batch's arrays
    batches: list[list[np.ndarray]] = field(default_factory=list)
    gives_one_number: bool = True


class FunctionMetrics:
    """Runs the metrics that are plain functions. All ranks must update them together.

    Each step calls a function on the global batch. If it gives one number for each batch of an
    evaluation, it is called once more at the end, on all rows, and that value is the result.
    """

    def __init__(self, model: Any, batch: GlobalBatch) -> None:
        self._model, self._batch = model, batch
        self._kept: dict[int, _Kept] | None = None  # by each metric's id, during an evaluation
        self._steps: int | None = None
        self.calls_python = False  # whether a test step does, which XLA cannot compile

    @contextmanager
    def attached(self, *, keeps_rows: bool) -> Iterator[None]:
        """Is held round a step."""

        def wrap(metric: Any) -> Callable[..., Any]:
            return partial(self._update, metric, metric.update_state, keeps_rows)

        with wrapped_updates(self._model, is_function_metric, wrap):
            yield

    @contextmanager
    def evaluating(self, steps: int | None) -> Iterator[None]:
        """Keeps the rows of the test steps within the block, until `finish` or its end."""
        with replaced(self, "_kept", {}), replaced(self, "_steps", steps):
            yield

    def finish(self) -> None:
        """Sets each function's metric to its value for all rows, which is the same on all ranks."""
        for kept in (self._kept or {}).values():
            if kept.gives_one_number:
                _update_with_all_rows(kept)

    def _update(
        self,
        metric: Any,
        update: Callable[..., Any],
        keeps_rows: bool,
        y_true: Any,
        y_pred: Any,
        sample_weight: Any = None,
    ) -> None:
        mean, refuse = keras_of(self._model).metrics.Mean, partial(_refusal, metric.name)
        update_mean, results = mean.update_state, []

        def observe(observed: Any, values: Any, *args: Any, **named: Any) -> Any:
            results.append(values)
            return update_mean(observed, values, *args, **named)

        own, state = (y_true, y_pred, sample_weight), metric.variables
        with ExitStack() as stack:
            whole = self._batch.gathered(own, metric_state=state, refuse=refuse, any_rows=True)
            y_true, y_pred, sample_weight = stack.enter_context(whole)
            stack.enter_context(replaced(mean, "update_state", observe))
            update(y_true, y_pred, sample_weight=sample_weight)
        if keeps_rows:
            self._keep_in_step(metric, (y_true, y_pred), results[-1])

    @tf.autograph.experimental.do_not_convert
    def _keep_in_step(self, metric: Any, given: tuple[Any, Any], values: Any) -> None:
        shape = tf.TensorShape(getattr(values, "shape", ()))
        if tf.is_symbolic_tensor(values) and shape.rank is not None and shape.num_elements() != 1:
            return  # It has a value for each row, and Keras's mean of those is right.
        tensors, rebuild = self._batch.flatten(given, partial(_refusal, metric.name))
        self.calls_python = True
        keep = partial(self._keep, metric, rebuild)
        self._batch.call_python(keep, [tf.size(values), *tensors], [])

    def _keep(
        self, metric: Any, rebuild: Callable[..., Any], size: np.ndarray, *arrays: np.ndarray
    ) -> list[Any]:
        if self._kept is None:  # A callback has run a tf.function of the user's own.
            return []
        kept = self._kept.setdefault(
            id(metric), _Kept(metric, MetricMemory(1, self._steps), rebuild)
        )
        kept.gives_one_number &= bool(size == 1)
        if kept.gives_one_number:
            copies = [np.array(array, ndmin=1) for array in arrays]  # TensorFlow reuses its memory.
            kept.memory.add(metric.name, sum(a.nbytes for a in copies), len(copies[0]))
            kept.batches.append(copies)
        return []


def _update_with_all_rows(kept: _Kept) -> None:
    """Sequences whose length differs between batches are joined by their tokens, and not padded.

    That is right if the function does not care which row a token is in, so it is tried both ways.
    """

    def result(arrays: Sequence[np.ndarray]) -> Any:
        kept.metric.reset_state()
        kept.metric.update_state(*kept.rebuild([tf.convert_to_tensor(a) for a in arrays]))
        return kept.metric.result()

    columns = list(zip(*kept.batches, strict=True))
    if all(len({array.shape[1:] for array in column}) == 1 for column in columns):
        result([np.concatenate(column) for column in columns])
        return
    has_tokens = all(len({array.shape[:2] for array in batch}) == 1 for batch in kept.batches)
    if has_tokens and all(len({array.shape[2:] for array in column}) == 1 for column in columns):
        tokens = [np.concatenate([a.reshape(-1, *a.shape[2:]) for a in c]) for c in columns]
        apart, together = result([a[:, None] for a in tokens]), result([a[None] for a in tokens])
        if np.allclose(apart, together, rtol=1e-4, equal_nan=True):
            return
    raise DataError(
        f"The metric {kept.metric.name!r} is a function of all rows, but their lengths differ "
        f"between batches, and orca never pads them. Pad every batch to one length. {_ADVICE}"
    )


def _refusal(metric: str, cause: str) -> ArgumentError:
    return ArgumentError(
        f"The metric {metric!r} is a function, so it is computed on the whole global batch, but "
        f"{cause}. {_ADVICE}"
    )

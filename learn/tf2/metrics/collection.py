"""Merges the metrics of all workers, by summing their states and never by averaging results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from learn.errors import ArgumentError
from learn.tf2.adapters.library import keras_of, overrides, unique
from learn.tf2.adapters.patching import patch_attribute, preserve_values
from learn.tf2.distributed.global_batch import GlobalBatch
from learn.tf2.metrics.function_metrics import FunctionMetrics
from learn.tf2.strategy import Strategy

Logs = dict[str, Any]


class MetricSet:
    """The metrics of one worker's model."""

    def __init__(self, model: Any, strategy: Strategy, batch: GlobalBatch) -> None:
        self._model, self._strategy, self._batch = model, strategy, batch
        self.function_metrics = FunctionMetrics(model, batch)
        # The index in `custom_metrics` of a metric whose state has proved to be no sum, or -1.
        self._non_additive_index = tf.Variable(-1, trainable=False)

    @property
    def variables(self) -> list[Any]:
        """The variables that hold the state of all metrics."""
        return unique(variable for metric in self._model.metrics for variable in _state_of(metric))

    @property
    def custom_metrics(self) -> list[Any]:
        """The metrics with a custom `update_state`. With one worker, none needs checking."""
        if self._strategy.worker_info.size == 1:
            return []
        metrics = _flatten_metrics(self._model.metrics)
        return [metric for metric in metrics if overrides(type(metric), "update_state")]

    @contextmanager
    def step_scope(self) -> Iterator[None]:
        """Patches the metrics for one step, so that their states can be summed over workers."""
        mean, custom_metrics = keras_of(self._model).metrics.Mean, self.custom_metrics
        with ExitStack() as stack:
            stock_update = mean.update_state

            def update_mean(metric: Any, *args: Any, **kwargs: Any) -> Any:
                return _update_by_rows(self._batch, partial(stock_update, metric), *args, **kwargs)

            stack.enter_context(patch_attribute(mean, "update_state", update_mean))
            for metric in _flatten_metrics(self._model.metrics):
                # tf_keras binds the method to the instance, where the class's patch misses it.
                if type(metric) is mean and "update_state" in vars(metric):
                    update = partial(_update_by_rows, self._batch, metric.update_state)
                    stack.enter_context(patch_attribute(metric, "update_state", update))
            for index, metric in enumerate(custom_metrics):
                update = partial(
                    self._update_and_test, index, _state_of(metric), metric.update_state
                )
                stack.enter_context(patch_attribute(metric, "update_state", update))
            yield

    @contextmanager
    def ignoring_updates(self) -> Iterator[None]:
        """Undoes the block's updates of every metric, also of one that the block creates."""
        with preserve_values(self.variables):
            yield
            self._model.reset_metrics()

    def check(self) -> None:
        """Raises if the states of a custom metric cannot be summed over the workers."""
        if stateless := [metric for metric in self.custom_metrics if not _state_of(metric)]:
            raise ArgumentError(
                f"The metric {stateless[0].name!r} keeps its state outside variables, so the "
                "workers' states cannot be merged. Keep sums in add_weight(), or use one worker."
            )
        if (index := int(self._non_additive_index.numpy())) >= 0:
            name = self.custom_metrics[index].name
            raise ArgumentError(
                f"The metric {name!r} has a state that is not a sum over rows, so the workers' "
                "states cannot be merged. Make update_state only add to its variables, or use one "
                "worker."
            )

    def merge_logs(self, last_logs: Mapping[str, Any], last_rows: int, rows: int) -> Logs:
        """Returns the logs of a finished pass over all workers' rows. It is a collective.

        The names come from the logs of the last step, which had `last_rows` of this worker's `rows`
        rows. As in Keras, a value that a custom step logs besides its metrics is that of the last
        batch.
        """
        self.check()
        last_values = {name: np.asarray(value) for name, value in last_logs.items()}
        own_matches = self._match_metrics(last_values) if rows else None
        self.function_metrics.finish()
        own = ([v.numpy() for v in self.variables], own_matches, last_values, last_rows)
        by_rank = self._strategy.all_gather_objects(own)
        states, matches, all_last_values, sizes = zip(*by_rank, strict=True)
        if len(states) > 1:
            self._sum_states(states)
        results = self._model.get_metrics_result()

        reported = [each for each in matches if each is not None]
        logs = {} if last_logs else dict(results)
        for name in last_logs:
            metrics = [m for m in reported[0][name] if all(m in each[name] for each in reported)]
            if metrics:
                logs[name] = results[name if name in metrics else metrics[0]]
            else:
                pairs = zip(all_last_values, sizes, strict=True)
                logs[name] = sum(values[name] * size for values, size in pairs if size) / sum(sizes)
        return {name: _to_python(value) for name, value in logs.items()}

    def _match_metrics(self, logs: Logs) -> dict[str, list[str]]:
        """Returns, for each entry of a step's logs, the metrics that have the same value.

        A custom step may log a metric under any name, so the names cannot be compared.
        """
        results = self._model.get_metrics_result()
        return {
            name: [metric for metric in results if _is_same(value, results[metric])]
            for name, value in logs.items()
        }

    def capture(self) -> dict[str, np.ndarray]:
        return {name: variable.numpy() for name, variable in self._variables_by_name().items()}

    def restore(self, states: list[dict[str, np.ndarray]]) -> None:
        """Sets the metrics to the sum of what `capture` returned on any number of workers."""
        self._model.reset_metrics()
        for name, variable in self._variables_by_name().items():
            if values := [state[name] for state in states if name in state]:
                _assign_sum(variable, values)

    def _variables_by_name(self) -> dict[str, Any]:
        """Returns the variables by name. Their positions change when a test step adds metrics."""
        by_name: dict[str, Any] = {}
        for metric in self._model.metrics:
            for index, variable in enumerate(_state_of(metric)):
                name = f"{metric.name} {index}"
                while name in by_name:
                    name += "'"
                by_name[name] = variable
        return by_name

    def _sum_states(self, states: tuple[list[np.ndarray], ...]) -> None:
        """Sets the metrics to the sum of the workers' states."""
        self._model.reset_metrics()
        for variable, values in zip(self.variables, zip(*states, strict=True), strict=True):
            _assign_sum(variable, values)

    def _update_and_test(
        self,
        index: int,
        variables: list[Any],
        update: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Updates a custom metric, and tests whether its state is a sum over rows.

        Such a state grows by the same amount when it gets the same rows a second time. The second
        update is undone.
        """
        before = _read(variables)
        update(*args, **kwargs)
        once = _read(variables)
        update(*args, **kwargs)
        for variable, *values in zip(variables, before, once, _read(variables), strict=True):
            variable.assign(values[1])
            start, first, second = (tf.cast(value, tf.float64) for value in values)
            tolerance = 1e-4 * (tf.abs(start) + tf.abs(second))
            differs = tf.reduce_any(tf.abs((second - first) - (first - start)) > tolerance)
            self._non_additive_index.assign(tf.where(differs, index, self._non_additive_index))


def _assign_sum(variable: Any, values: Sequence[np.ndarray]) -> None:
    """Sets a variable that has just been reset to the sum of the workers' values."""
    start = variable.numpy()  # The initial value need not be zero, and must count only once.
    variable.assign(values[0] + sum(value - start for value in values[1:]))


def _update_by_rows(
    batch: GlobalBatch, update: Callable[..., Any], values: Any, sample_weight: Any = None
) -> Any:
    """Updates a `Mean`, and weights a single number for the batch by the batch's rows.

    Keras would give it the weight 1, whatever the size of this worker's share.
    """
    if sample_weight is None and tf.is_tensor(values) and values.shape.rank == 0:
        sample_weight = tf.convert_to_tensor(batch.rows)
    return update(values, sample_weight=sample_weight)


def _state_of(metric: Any) -> list[Any]:
    """Returns a metric's variables, with the plain tf.Variables that Keras 3 does not list."""
    parts = _flatten_metrics([metric])
    plain = (v for part in parts for v in vars(part).values() if isinstance(v, tf.Variable))
    return unique([*metric.variables, *plain])


def _flatten_metrics(metrics: list[Any]) -> list[Any]:
    """Returns the metrics together with those that they contain, at every depth."""
    nested = ([metric, *_flatten_metrics(getattr(metric, "metrics", []))] for metric in metrics)
    return unique(metric for group in nested for metric in group)


def _read(variables: list[Any]) -> list[tf.Tensor]:
    return [tf.identity(variable) for variable in variables]


def _is_same(logged: Any, result: Any) -> bool:
    return np.shape(logged) == np.shape(result) and np.allclose(logged, result, equal_nan=True)


def _to_python(value: Any) -> Any:
    """Returns a float for a scalar, and a NumPy array for anything else."""
    array = np.asarray(value)
    return float(array) if array.size == 1 and not array.ndim else array

"""Metrics over the rows of all workers. Their states are added up, never their results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from learn.errors import ArgumentError
from learn.tf2.adapters.library import keras_of, overrides, unique
from learn.tf2.adapters.patching import keeping, replaced
from learn.tf2.distributed.global_batch import GlobalBatch
from learn.tf2.metrics.function_metrics import FunctionMetrics
from learn.tf2.strategy import Strategy

Logs = dict[str, Any]


class Scores:
    def __init__(self, model: Any, strategy: Strategy, batch: GlobalBatch) -> None:
        self._model, self._strategy, self._batch = model, strategy, batch
        self.functions = FunctionMetrics(model, batch)
        self._unaddable = tf.Variable(-1, trainable=False)  # a place in `custom`, once one is seen

    @property
    def variables(self) -> list[Any]:
        return unique(variable for metric in self._model.metrics for variable in _state_of(metric))

    @property
    def custom(self) -> list[Any]:
        """The user's own metric classes, where several workers have to add them up."""
        if self._strategy.worker_info.size == 1:
            return []
        return [m for m in _flattened(self._model.metrics) if overrides(type(m), "update_state")]

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Held round a step."""
        mean, custom = keras_of(self._model).metrics.Mean, self.custom
        with ExitStack() as stack:
            stock_update = mean.update_state

            def update_mean(metric: Any, *args: Any, **kwargs: Any) -> Any:
                return _by_rows(self._batch, partial(stock_update, metric), *args, **kwargs)

            stack.enter_context(replaced(mean, "update_state", update_mean))
            for metric in _flattened(self._model.metrics):
                if type(metric) is mean and "update_state" in vars(metric):  # tf_keras binds it
                    update = partial(_by_rows, self._batch, metric.update_state)
                    stack.enter_context(replaced(metric, "update_state", update))
            for place, metric in enumerate(custom):
                update = partial(self._tested, place, _state_of(metric), metric.update_state)
                stack.enter_context(replaced(metric, "update_state", update))
            yield

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        """Leaves the block's rows out of every metric, also of one that the block creates."""
        with keeping(self.variables):
            yield
            self._model.reset_metrics()

    def check(self) -> None:
        if stateless := [metric for metric in self.custom if not _state_of(metric)]:
            raise ArgumentError(
                f"The metric {stateless[0].name!r} keeps its state outside variables, so the "
                "workers' states cannot be merged. Keep sums in add_weight(), or use one worker."
            )
        if (place := int(self._unaddable.numpy())) >= 0:
            raise ArgumentError(
                f"The metric {self.custom[place].name!r} has a state that is not a sum over rows, "
                "so the workers' states cannot be merged. Make update_state only add to its "
                "variables, or use one worker."
            )

    def merged(self, last_logs: Mapping[str, Any], last_rows: int, rows: int) -> Logs:
        """The logs of a finished pass, the same on every worker, from those of its last step.

        What a custom step logs besides its metrics is, as in Keras, that of the last batch.
        """
        self.check()
        results = self._model.get_metrics_result()
        last = {name: np.asarray(value) for name, value in last_logs.items()}
        # A step may log a metric under any name, so they are matched by their values.
        matches = {n: [m for m in results if _is_same(v, results[m])] for n, v in last.items()}
        self.functions.finish()
        own = ([v.numpy() for v in self.variables], matches if rows else None, last, last_rows)
        states, *gathered = zip(*self._strategy.gather_objects(own), strict=True)
        results = self._results_of(states) if len(states) > 1 else self._model.get_metrics_result()

        all_matches, lasts, sizes = gathered
        known = [found for found in all_matches if found is not None]
        logs = {} if last_logs else dict(results)
        for name in last_logs:
            metrics = [m for m in known[0][name] if all(m in found[name] for found in known)]
            if metrics:
                logs[name] = results[name if name in metrics else metrics[0]]
            else:
                weighted = (logged[name] * n for logged, n in zip(lasts, sizes, strict=True) if n)
                logs[name] = sum(weighted) / sum(sizes)
        return {name: _plain(value) for name, value in logs.items()}

    def capture(self) -> dict[str, np.ndarray]:
        return {name: variable.numpy() for name, variable in self._by_name().items()}

    def restore(self, states: list[dict[str, np.ndarray]]) -> None:
        """To the sum of any number of workers' captures."""
        self._model.reset_metrics()
        for name, variable in self._by_name().items():
            if values := [state[name] for state in states if name in state]:
                _add_up(variable, values)

    def _by_name(self) -> dict[str, Any]:
        """Not by place, since a test step may have added metrics in between."""
        named: dict[str, Any] = {}
        for metric in self._model.metrics:
            for place, variable in enumerate(_state_of(metric)):
                name = f"{metric.name} {place}"
                while name in named:
                    name += "'"
                named[name] = variable
        return named

    def _results_of(self, states: tuple[list[np.ndarray], ...]) -> Logs:
        self._model.reset_metrics()
        for variable, values in zip(self.variables, zip(*states, strict=True), strict=True):
            _add_up(variable, values)
        return self._model.get_metrics_result()

    def _tested(
        self, place: int, variables: list[Any], update: Callable[..., Any], *args: Any, **named: Any
    ) -> None:
        """A state that is a sum grows by as much again when it gets the same rows again."""
        before = _read(variables)
        update(*args, **named)
        once = _read(variables)
        update(*args, **named)
        for variable, *values in zip(variables, before, once, _read(variables), strict=True):
            variable.assign(values[1])
            start, first, second = (tf.cast(value, tf.float64) for value in values)
            slack = 1e-4 * (tf.abs(start) + tf.abs(second))
            differs = tf.reduce_any(tf.abs((second - first) - (first - start)) > slack)
            self._unaddable.assign(tf.where(differs, place, self._unaddable))


def _add_up(variable: Any, values: Sequence[np.ndarray]) -> None:
    """Sets a variable that has just been reset to the sum of the workers' values."""
    start = variable.numpy()  # need not be zero, and counts once
    variable.assign(values[0] + sum(value - start for value in values[1:]))


def _by_rows(
    batch: GlobalBatch, update: Callable[..., Any], values: Any, sample_weight: Any = None
) -> Any:
    """One number for a batch counts by its rows. Keras would count each worker's share as one."""
    if sample_weight is None and tf.is_tensor(values) and values.shape.rank == 0:
        sample_weight = tf.convert_to_tensor(batch.rows)
    return update(values, sample_weight=sample_weight)


def _state_of(metric: Any) -> list[Any]:
    """Keras 3 does not list the plain tf.Variables that a metric holds."""
    parts = _flattened([metric])
    plain = (v for part in parts for v in vars(part).values() if isinstance(v, tf.Variable))
    return unique([*metric.variables, *plain])


def _flattened(metrics: list[Any]) -> list[Any]:
    nested = ([metric, *_flattened(getattr(metric, "metrics", []))] for metric in metrics)
    return unique(metric for group in nested for metric in group)


def _read(variables: list[Any]) -> list[tf.Tensor]:
    return [tf.identity(variable) for variable in variables]


def _is_same(logged: Any, result: Any) -> bool:
    return np.shape(logged) == np.shape(result) and np.allclose(logged, result, equal_nan=True)


def _plain(value: Any) -> Any:
    array = np.asarray(value)
    return float(array) if array.size == 1 and not array.ndim else array

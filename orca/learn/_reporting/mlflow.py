"""Logs a call of fit to MLflow, from the driver, the same way for every framework."""

from __future__ import annotations

import importlib
import inspect
import re
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import count
from typing import TYPE_CHECKING, Any, ClassVar

from learn.errors import ArgumentError
from orca.learn import _arguments as arguments
from orca.learn._reporting.redaction import redacted

if TYPE_CHECKING:
    from mlflow import MlflowClient

    from orca.data._convert.selection import ColumnArguments
    from orca.learn._estimator import BaseEstimator

_COUNTS = ("epoch", "batch_count", "num_samples")
_LONGEST_NAME, _LONGEST_VALUE = 240, 6000  # MLflow's limits, less room for a number after a name


class MLflowLogger:
    """A framework adds how its epochs reach the driver, and its flavour."""

    _flavors: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        experiment: str | None = None,
        *,
        log_config: bool = True,
        log_model: bool = True,
        model_args: Mapping[str, Any] | None = None,
        **run_kw: Any,
    ) -> None:
        super().__init__()
        if not find_spec("mlflow"):
            raise ArgumentError(
                "MLflowCallback needs mlflow on the driver. Install orca-estimator[mlflow]."
            )
        if not isinstance(experiment, str | None) or experiment == "":
            raise ArgumentError(f"experiment= takes an experiment's name, not {experiment!r}.")
        if experiment and "experiment_id" in run_kw:
            raise ArgumentError("Pass experiment or experiment_id, not both.")
        if not isinstance(model_args, Mapping | None):
            raise ArgumentError(f"model_args must be a dict, not {model_args!r}.")
        self.experiment, self.model_args, self.run_kw = experiment, dict(model_args or {}), run_kw
        self.log_config = arguments.flag("log_config", log_config)
        self.log_model = arguments.flag("log_model", log_model)
        self.run_id: str | None = None
        self.model_uri: str | None = None

    @contextmanager
    def _tracking(
        self, estimator: BaseEstimator, call: Mapping[str, Any], resume: bool
    ) -> Iterator[Callable[[Mapping[str, Any]], None]]:
        """Held round the call. What it gives takes an epoch's numbers, among them "epoch"."""
        import mlflow  # only now, since it is optional

        self._check_keywords()
        self.model_uri = None
        with self._run() as run_id:
            self.run_id = run_id
            record = _Record(mlflow.MlflowClient(), run_id, resume)
            config = {"config": estimator._config} if self.log_config else {}
            record.add_params({**call, **_settings_of(estimator), **config})
            # The seed waits for an epoch, since resuming may yet replace it.
            yield lambda stats: record.add_epoch(stats, {"seed": estimator.seed})
            try:
                record.flush()
                if self.log_model:
                    logged = self._log_model(estimator, {"name": "model", **self.model_args})
                    self.model_uri = logged.model_uri
            except Exception as error:
                error.add_note("Only logging to MLflow failed. The estimator has finished its fit.")
                raise

    def _log_model(self, estimator: Any, keywords: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _check_keywords(self) -> None:
        """Now, and not when the training is over."""
        known = _keywords_of("mlflow", "start_run")
        for keyword in self.run_kw:
            arguments.choice("MLflowCallback's keyword", keyword, known)
        flavors = self._flavors if self.model_args else ()
        known = sorted({name for path in flavors for name in _keywords_of(path, "log_model")})
        for keyword in self.model_args:
            arguments.choice("A key of model_args", keyword, known)

    @contextmanager
    def _run(self) -> Iterator[str]:
        import mlflow

        active, keywords = mlflow.active_run(), dict(self.run_kw)
        wanted = keywords.get("run_id")
        if active and not keywords.get("nested"):
            if wanted not in (None, active.info.run_id):
                raise ArgumentError(
                    f"MLflowCallback is for the run {wanted}, and {active.info.run_id} is active. "
                    "Call mlflow.end_run() first, or leave out run_id=."
                )
            yield active.info.run_id  # the user's, which is theirs to end
            return
        if self.experiment is not None:
            found = mlflow.get_experiment_by_name(self.experiment)
            keywords["experiment_id"] = (
                found.experiment_id if found else mlflow.create_experiment(self.experiment)
            )
        elif active:  # MLflow would put a nested run in the default experiment
            keywords.setdefault("experiment_id", active.info.experiment_id)
        started, status = mlflow.start_run(**keywords), "FAILED"
        try:
            yield started.info.run_id
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            mlflow.end_run(status)


class _Record:
    """One call's entries in a run, which may hold those of earlier calls."""

    def __init__(self, client: MlflowClient, run_id: str, resume: bool) -> None:
        self._client, self._run_id = client, run_id
        held = client.get_run(run_id).data
        self._params: dict[str, str] = dict(held.params)
        # A checkpoint may be older than the last epoch that its call logged.
        self._logged = {
            (name, metric.step)
            for name in (held.metrics if resume else ())
            for metric in client.get_metric_history(run_id, name)
        }
        self._unsent: dict[str, list[Any]] = {"params": [], "metrics": []}

    def add_params(self, params: Mapping[str, Any]) -> None:
        self._note(params)
        self.flush()

    def add_epoch(self, stats: Mapping[str, Any], params: Mapping[str, Any]) -> None:
        from mlflow.entities import Metric

        self._note(params)
        step, now = int(stats["epoch"]), int(time.time() * 1000)
        for given, value in stats.items():
            if given not in _COUNTS and (name := _allowed(given), step) not in self._logged:
                self._logged.add((name, step))
                self._unsent["metrics"].append(Metric(name, float(value), now, step))
        try:
            self.flush()
        except Exception as error:  # an outage of the store is not worth the training
            warnings.warn(
                f"MLflow did not take epoch {step}, which is sent again later: {error}",
                stacklevel=1,
            )

    def flush(self) -> None:
        if any(self._unsent.values()):
            self._client.log_batch(self._run_id, **self._unsent, synchronous=True)
            self._unsent = {"params": [], "metrics": []}

    def _note(self, params: Mapping[str, Any]) -> None:
        """A run's parameter cannot change, so another value goes to `name_2`, and so on."""
        from mlflow.entities import Param

        for given, value in _flattened(redacted(params)):
            names = (_allowed(given) + (f"_{number}" if number > 1 else "") for number in count(1))
            name = next(name for name in names if self._params.get(name, value) == value)
            if name not in self._params:
                self._params[name] = value
                self._unsent["params"].append(Param(name, value))


def call_record(batch_size: int, shuffle: bool | None, columns: ColumnArguments) -> dict[str, Any]:
    """The arguments of fit that every framework has, and that are worth a record."""
    names = {n: getattr(columns, n) for n in ("feature_cols", "label_cols", "weight_col")}
    return {"batch_size": batch_size, "shuffle": shuffle, **names}


def _settings_of(estimator: BaseEstimator) -> dict[str, Any]:
    backend = "horovod" if estimator._manager.factory.uses_horovod else "ray"
    return {"workers": estimator.num_workers, "backend": backend, **vars(estimator._step_options)}


def _flattened(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None or prefix:
            yield f"{prefix}{key}", str(value)[:_LONGEST_VALUE]


def _allowed(name: Any) -> str:
    """MLflow refuses other characters, and a name that would be another as a path."""
    parts = re.sub(r"[^\w./ -]", "_", str(name))[:_LONGEST_NAME].split("/")
    return "/".join(re.sub(r"^\.+", "_", part) or "_" for part in parts)


def _keywords_of(module: str, function: str) -> list[str]:
    parameters = inspect.signature(getattr(importlib.import_module(module), function)).parameters
    return [name for name, each in parameters.items() if each.kind is not each.VAR_KEYWORD]

"""Parameters, metrics and the model in MLflow."""

from contextlib import AbstractContextManager
from typing import Any

from learn.pytorch.runner import TorchRunner
from orca.learn._reporting.mlflow import MLflowLogger
from orca.learn.pytorch.callbacks._reporter import Listener, Reporter, Run, scalars

__all__ = ["MLflowCallback"]


class MLflowCallback(MLflowLogger, Reporter):
    """Logs a call of `fit` from the driver: its parameters, each epoch once, and the module.

    It logs to the active run and leaves it open, or else starts a run and ends it. Afterwards
    `run_id` and `model_uri` are set. It needs the extra `mlflow`.

    Args:
        experiment: The name of a new run's experiment, which is made if need be.
        log_config: Adds the estimator's config to the parameters.
        log_model: Logs the trained module with `mlflow.pytorch`, when the call has succeeded.
        model_args: For `mlflow.pytorch.log_model`. With an `input_example` the module is stored
            in MLflow's default format, and without one as a pickle.
        **run_kw: For `mlflow.start_run`, such as `run_name`, `tags`, `run_id` or `nested`.
    """

    _flavors = ("mlflow.pytorch",)

    def after_train_epoch(self, runner: TorchRunner) -> None:
        self._tell(runner, scalars(runner.epoch_stats) | {"epoch": runner.epochs})

    def _listening(self, run: Run) -> AbstractContextManager[Listener]:
        return self._tracking(run.estimator, run.arguments, run.resume)

    def _log_model(self, estimator: Any, keywords: dict[str, Any]) -> Any:
        import mlflow.pytorch  # only now, since it is optional

        if keywords.get("input_example") is None:  # which the default format is traced on
            keywords.setdefault("serialization_format", "pickle")
        return mlflow.pytorch.log_model(estimator.get_model(), **keywords)

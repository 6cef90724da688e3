"""A callback that logs parameters, metrics and the model to MLflow."""

from typing import Any

from orca._ported.torch_callbacks import Callback
from orca.learn._reporting.mlflow import MLflowLogger

__all__ = ["MLflowCallback"]


class MLflowCallback(MLflowLogger, Callback):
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

    def _log_model(self, estimator: Any, keywords: dict[str, Any]) -> Any:
        import mlflow.pytorch  # an optional dependency

        if keywords.get("input_example") is None:  # The default format needs one for tracing.
            keywords.setdefault("serialization_format", "pickle")
        return mlflow.pytorch.log_model(estimator.get_model(), **keywords)

"""Callbacks for the Keras estimator that run on the driver. Keras's own are taken as they are."""

from typing import Any

from learn.tf2.adapters.library import is_keras_2
from orca.learn._reporting.mlflow import MLflowLogger

__all__ = ["MLflowCallback"]


class MLflowCallback(MLflowLogger):
    """Logs a call of `fit` from the driver: its parameters, each epoch once, and the model.

    It logs to the active run and leaves it open, or else starts a run and ends it. Afterwards
    `run_id` and `model_uri` are set. It needs the extra `mlflow`.

    Args:
        experiment: The name of a new run's experiment, which is made if need be.
        log_config: Adds the estimator's config to the parameters.
        log_model: Logs the trained model when the call has succeeded: one of Keras 3 with
            `mlflow.keras`, and one of tf_keras with `mlflow.tensorflow`.
        model_args: For that flavour's `log_model`.
        **run_kw: For `mlflow.start_run`, such as `run_name`, `tags`, `run_id` or `nested`.
    """

    _flavors = ("mlflow.keras", "mlflow.tensorflow")

    def _log_model(self, estimator: Any, keywords: dict[str, Any]) -> Any:
        import mlflow  # only now, since it is optional

        model = estimator.get_model()
        flavor = mlflow.tensorflow if is_keras_2(model) else mlflow.keras
        return flavor.log_model(model, **keywords)

"""orca's own callbacks for the Keras estimator. Keras's callbacks can be used as they are."""

from typing import Any

from learn.tf2.adapters.library import is_keras_2
from orca.learn._reporting.mlflow import MLflowLogger

__all__ = ["MLflowCallback"]


class MLflowCallback(MLflowLogger):
    """Logs the parameters, the metrics of each epoch and the model of a `fit` to MLflow.

    It runs on the driver, and logs each epoch once, even after a restart. If a run is active, it
    logs to that run and leaves it open. Otherwise it starts a run and ends it. It needs the extra
    `mlflow`.

    Args:
        experiment: The name of the experiment for a new run. It is created if it does not exist.
        log_config: Adds the estimator's config to the parameters.
        log_model: Logs the trained model if the fit succeeds. A Keras 3 model is logged with
            `mlflow.keras`, and a tf_keras model with `mlflow.tensorflow`.
        log_predictor: Logs the estimator's export as a pyfunc model, which takes the raw columns
            and needs neither Spark nor Ray. Its param `output` is "raw" (the default),
            "probability" or "class". If the model cannot be exported without its code, the callback
            only warns. The default is the value of `log_model`.
        model_args: Keyword arguments for the `log_model` of that Keras flavour.
        **run_kw: Keyword arguments for `mlflow.start_run`, such as `run_name`, `tags`, `run_id` or
            `nested`.

    Attributes:
        run_id: The run of the last fit.
        model_uri: The URI of the model that the last fit logged, or None.
        predictor_uri: The URI of the predictor that the last fit logged, or None.
    """

    _flavors = ("mlflow.keras", "mlflow.tensorflow")

    def _log_model(self, estimator: Any, keywords: dict[str, Any]) -> Any:
        import mlflow  # imported here because it is an optional dependency

        model = estimator.get_model()
        flavor = mlflow.tensorflow if is_keras_2(model) else mlflow.keras
        return flavor.log_model(model, **keywords)

"""Keras models as stages of a Spark ML pipeline."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

from orca.learn.tf2 import Estimator  # isort: skip (first: it names a missing extra)

from learn.serialization import Serialized
from learn.state.snapshot import Snapshot
from learn.step_options import StepOptions
from learn.tf2.adapters.library import is_stock, is_stock_loss, loss_name
from learn.tf2.loop import Options
from learn.tf2.metrics.logits import last_activation
from learn.tf2.runner import TFRunner
from learn.tf2.saving import checkpoint
from learn.tf2.spec import KerasSpec
from orca.learn.tf2._building import factory_of
from orca.ml._estimator import BaseStage
from orca.ml._model import BaseModel, Predicting
from orca.ml._params import function, param

__all__ = ["KerasEstimator", "KerasModel"]


class KerasModel(BaseModel):
    """What `KerasEstimator.fit` gives. It transforms batches and streams, and needs no Ray.

    It has the estimator's columns and training settings as Params. `transform` adds
    `predictionCol`, and for a classifier `rawPredictionCol` and `probabilityCol`.
    """

    _kind, _weights_file = "KerasModel", "weights.ckpt"

    def getModel(self) -> Any:
        """A new, plain Keras model with the trained weights."""
        runner = self._predicting.factory.build_alone(self._fitted.snapshot, predict_only=True)
        return cast(TFRunner, runner).model

    @staticmethod
    def _predicting_with(parts: dict[str, Any], backend: str) -> Predicting:
        spec = KerasSpec(
            model_creator=parts["model_creator"],
            config=parts["config"],
            step_options=StepOptions(precision=parts["precision"]),
            registered=parts["registered"],
        )
        return Predicting(
            factory=factory_of(spec, backend),
            options=Serialized.of(Options(callbacks=(), verbose=0)),
            column_rules={"takes_text": True, "takes_names": True},
        )

    @staticmethod
    def _to_file(snapshot: Snapshot) -> bytes:
        return checkpoint.to_file(snapshot)

    @staticmethod
    def _from_file(content: bytes, source: str) -> Snapshot:
        return checkpoint.from_file(content, source, 0, trusted=False)


class KerasEstimator(BaseStage[KerasModel]):
    """Trains a Keras model on Ray, as a stage of a Pipeline, CrossValidator and the like.

    Every keyword is a Param, with a getter and a setter. `explainParams()` lists them all.

    Args:
        modelCreator: `f(config)`, giving a model of Keras 3 or of tf_keras. A stock cross-entropy
            as its loss makes the stage a classifier; for any other, set `outputType`.
        compileArgsCreator: `f(config)`, giving `compile`'s arguments for a model without.
        **params: `featuresCol`, `labelCol`, `weightCol`, `predictionCol`, `epochs`, `batchSize`,
            `seed`, `config`, `workersPerNode` and the others in docs/spark-ml.md.
    """

    modelCreator = param("modelCreator", "a function of the config that makes a model", function)
    compileArgsCreator = param(
        "compileArgsCreator", "a function of the config that gives compile's arguments", function
    )

    _kind, _model_class, _factory = "KerasEstimator", KerasModel, Estimator.from_keras
    _creators = {  # noqa: RUF012 (a ClassVar of the base)
        "model_creator": "modelCreator",
        "compile_args_creator": "compileArgsCreator",
    }
    _pickled = (*BaseStage._pickled, *_creators.values())

    def __init__(
        self, *, modelCreator: Any = None, compileArgsCreator: Any = None, **params: Any
    ) -> None:
        super().__init__(modelCreator=modelCreator, compileArgsCreator=compileArgsCreator, **params)

    def _parts(self, estimator: Estimator, settings: Mapping[str, Any]) -> dict[str, Any]:
        spec = estimator._spec
        # tf_keras registers classes of its own, whose private paths must not be saved.
        registered = {
            library: own
            for library, objects in spec.registered.items()
            if (own := {key: value for key, value in objects.items() if not is_stock(value)})
        }
        return {
            "model_creator": spec.model_creator,
            "config": spec.config,
            "precision": spec.step_options.precision,
            "registered": registered,
        }

    def _output_type(self, estimator: Estimator) -> str:
        return _output_type(estimator.get_model(set_weights=False))


def _output_type(model: Any) -> str:
    loss: Any = getattr(model, "loss", None)
    if isinstance(loss, Mapping | list | tuple) and len(loss) == 1:
        [loss] = loss.values() if isinstance(loss, Mapping) else loss
    name = loss_name(loss).lower() if is_stock_loss(loss) else ""
    if "crossentropy" not in name and name != "bce":
        return "values"
    settings = loss.get_config() if hasattr(loss, "get_config") else {}
    is_logits = settings.get("from_logits") and last_activation(model) not in ("sigmoid", "softmax")
    form = "logits" if is_logits else "probabilities"
    return form if "categorical" in name else f"multilabel {form}"

"""PyTorch models as stages of a Spark ML pipeline."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from orca.learn.pytorch import Estimator, _calls  # isort: skip (first: it names a missing extra)

from torch import nn

from learn.distributed.worker_info import WorkerInfo
from learn.pytorch.callbacks import Callback, CallbackList
from learn.pytorch.losses.wrapper import LossWrapper
from learn.pytorch.options import Options
from learn.pytorch.saving import checkpoint
from learn.pytorch.seeding import seeded
from learn.pytorch.spec import TorchSpec
from learn.serialization import Serialized
from learn.state.snapshot import Snapshot
from learn.step_options import StepOptions
from orca.learn.pytorch._building import factory_of, module_of
from orca.ml._estimator import BaseStage
from orca.ml._model import BaseModel, Predicting
from orca.ml._params import function, param

__all__ = ["TorchEstimator", "TorchModel"]

_PREDICTING_HOOKS = (
    *("before_pred_epoch", "before_pred_iter", "on_pred_forward"),
    *("after_pred_iter", "after_pred_epoch"),
)
_OUTPUT_TYPES = {
    "class logits": "logits",
    "logits": "multilabel logits",
    "probabilities": "multilabel probabilities",
    "values": "values",
    None: "values",
}


class TorchModel(BaseModel):
    """What `TorchEstimator.fit` gives. It transforms batches and streams, and needs no Ray.

    It has the estimator's columns and training settings as Params. `transform` adds
    `predictionCol`, and for a classifier `rawPredictionCol` and `probabilityCol`.
    """

    _kind, _weights_file = "TorchModel", "weights.pt"

    def getModel(self) -> nn.Module:
        """A new module with the trained weights, in eval mode."""
        return module_of(self._predicting.factory, self._fitted.snapshot)

    @staticmethod
    def _predicting_with(parts: dict[str, Any], backend: str) -> Predicting:
        spec = TorchSpec(
            model=parts["model"],
            optimizer=parts.get("optimizer"),
            loss=parts.get("loss"),
            scheduler_creator=parts.get("scheduler_creator"),
            config=parts["config"],
            operator=parts["training_operator_cls"],
            step_options=StepOptions(precision=parts["precision"]),
        )
        is_collated = spec.config.get("collate_fn") is not None
        return Predicting(
            factory=factory_of(spec, backend, parts["initialization_hook"]),
            options=Serialized.of(Options(callbacks=_calls.hooks(parts["callbacks"]))),
            column_rules={"takes_text": is_collated, "takes_ragged": is_collated},
            row_by_row=is_collated,  # a collate function may sort its rows
        )

    @staticmethod
    def _to_file(snapshot: Snapshot) -> bytes:
        return checkpoint.to_file(snapshot)

    @staticmethod
    def _from_file(content: bytes, source: str) -> Snapshot:
        # Trusted as the code beside it is, for a module whose extra state holds objects.
        return checkpoint.from_state_dict(checkpoint.read(content, source, trusted=True), source, 0)


class TorchEstimator(BaseStage[TorchModel]):
    """Trains a PyTorch model on Ray, as a stage of a Pipeline, CrossValidator and the like.

    Every keyword is a Param, with a getter and a setter. `explainParams()` lists them all.

    Args:
        model: `f(config)`, a class, or a module, which is copied.
        optimizer: `f(model, config)`, or an optimizer class, which gets `config["lr"]`.
        loss: A loss, a loss class, a function of (output, labels), or `f(config)`. A stock loss
            for classes makes the stage a classifier; for any other, set `outputType`.
        metrics: As for `Estimator.from_torch`. They reach the model's `history`.
        schedulerCreator: `f(optimizer, config)`.
        **params: `featuresCol`, `labelCol`, `weightCol`, `predictionCol`, `epochs`, `batchSize`,
            `seed`, `config`, `workersPerNode` and the others in docs/spark-ml.md.
    """

    model = param("model", "a function of the config that makes a module, or a module", function)
    optimizer = param("optimizer", "a function of the model and the config, or a class")
    loss = param("loss", "a loss, or a function of the config that makes one", function)
    metrics = param("metrics", "one metric, a list, or a dict by name")
    schedulerCreator = param("schedulerCreator", "a function of optimizer and config", function)

    _kind, _model_class, _factory = "TorchEstimator", TorchModel, Estimator.from_torch
    _creators = {  # noqa: RUF012 (a ClassVar of the base)
        "model": "model",
        "optimizer": "optimizer",
        "loss": "loss",
        "metrics": "metrics",
        "scheduler_creator": "schedulerCreator",
    }
    _pickled = (*BaseStage._pickled, *_creators.values())

    def __init__(
        self,
        *,
        model: Any = None,
        optimizer: Any = None,
        loss: Any = None,
        metrics: Any = None,
        schedulerCreator: Any = None,
        **params: Any,
    ) -> None:
        super().__init__(model=model, optimizer=optimizer, loss=loss, metrics=metrics, **params)
        self.setParams(schedulerCreator=schedulerCreator)

    def _parts(self, estimator: Estimator, settings: Mapping[str, Any]) -> dict[str, Any]:
        spec = estimator._spec
        given = _calls.hooks(self._value("callbacks"))
        parts = {
            "model": spec.model,
            "config": spec.config,
            "precision": spec.step_options.precision,
            "training_operator_cls": spec.operator,
            "initialization_hook": settings.get("initialization_hook"),
            "callbacks": list(filter(_has_a_say_in_predicting, given)),
        }
        if spec.operator is None:
            return parts
        # An operator's setup may use any of them.
        return parts | {n: getattr(spec, n) for n in ("optimizer", "loss", "scheduler_creator")}

    def _output_type(self, estimator: Estimator) -> str:
        factory = estimator._manager.factory
        with seeded(estimator.seed), factory.lone_strategy(WorkerInfo()).creating():
            loss = estimator._spec.build_loss()
        is_known = callable(loss) and not isinstance(loss, nn.SoftMarginLoss)  # of labels -1 and 1
        return _OUTPUT_TYPES[LossWrapper(loss).scores if is_known else None]


def _has_a_say_in_predicting(callback: Callback) -> bool:
    return CallbackList([callback]).overrides(*_PREDICTING_HOOKS)

"""The base class of the stages that train, TorchEstimator and KerasEstimator."""

from __future__ import annotations

import inspect
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Self, TypeVar

from pyspark.ml import Estimator
from pyspark.ml.util import MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import DataFrame, functions

from learn.errors import ArgumentError
from learn.state.snapshot import Snapshot
from learn.state.stored_code import PickledCode
from orca._predict import spark
from orca.data._convert import spark_columns
from orca.data._convert.selection import check_column_name
from orca.learn import _arguments as arguments
from orca.learn._estimator import trainer_of
from orca.ml._model import BaseModel, FitResult
from orca.ml._params import StageParams, as_callable, as_dict, as_string, param, resolve_columns
from orca.ml._persistence import StageContents, StageReader, StageWriter
from orca.ml._prediction_columns import PredictionColumns, are_class_scores, flatten_outputs
from orca.ml._predictor import StagePredictor, check_data_frame
from ray_context.tracebacks import short_tracebacks

M = TypeVar("M", bound=BaseModel)

# A fit also builds its model on the driver, which seeds random generators that all threads share.
# So the fits of a validator with parallelism > 1 run one at a time.
_FIT_LOCK = threading.Lock()
_WARN_AFTER_SECONDS = 10.0

_LOG = logging.getLogger("orca")

# These map keywords of the underlying estimator to the Params that supply them.
_ESTIMATOR_KEYWORDS = {
    "config": "config",
    "backend": "backend",
    "workers_per_node": "workersPerNode",
    "num_workers": "numWorkers",
    "seed": "seed",
    "use_gpu": "useGpu",
}
_FIT_KEYWORDS = {
    "epochs": "epochs",
    "batch_size": "batchSize",
    "shuffle": "shuffle",
    "callbacks": "callbacks",
    "transform": "batchTransform",
    "allow_nan": "allowNan",
}
_DATA_KEYWORDS = {
    "feature_cols": "featuresCols",
    "label_cols": "labelCols",
    "weight_col": "weightCol",
    "validation_data": "validationIndicatorCol",
}
# A saved stage pickles these Params and its creators. All other Params are saved as JSON.
_PICKLED_PARAMS = ("config", "callbacks", "batchTransform", "estimatorArgs", "fitArgs")


class BaseStage(Estimator[M], StageParams, MLReadable[Any], MLWritable):
    """A stage that trains by calling the `fit` of an orca estimator.

    Each framework's subclass adds the Params for its creators, and selects what predicting needs.
    """

    workersPerNode = param("workersPerNode", "the workers that share a node", arguments.count)
    numWorkers = param("numWorkers", "workers in all, in place of workersPerNode", arguments.count)
    backend = param("backend", "'ray' for the framework's own collectives, or 'horovod'", as_string)
    callbacks = param("callbacks", "a list of the framework's callbacks")
    batchTransform = param(
        "batchTransform", "maps a batch's dict of arrays, by column name, to the same", as_callable
    )
    estimatorArgs = param("estimatorArgs", "more keywords for from_torch or from_keras", as_dict)
    fitArgs = param("fitArgs", "more keywords for the estimator's fit", as_dict)

    _kind: ClassVar[str]  # The class name that a saved stage records.
    _model_class: type[M]
    _predictor_class: ClassVar[type[StagePredictor]]
    _make_estimator: Callable[..., Any]  # Either from_torch or from_keras, as a staticmethod.
    # Maps the creators' keywords to their Params. The first entry is the model's creator.
    _creator_keywords: ClassVar[Mapping[str, str]]

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._setDefault(workersPerNode=1, backend="ray")
        self.setParams(**params)

    def write(self) -> MLWriter:
        """Returns Spark's writer, which has `overwrite()` and `save(path)`."""
        names = [*_PICKLED_PARAMS, *self._creator_keywords.values()]
        code = PickledCode.of({name: self._value(name) for name in names if self.isSet(name)})
        return StageWriter(self, self._kind, StageContents(code=code), pickled_params=names)

    @classmethod
    def read(cls) -> MLReader[Self]:
        """Returns Spark's reader. Loading needs `OrcaContext.trust_saved_code = True`."""
        return StageReader(cls._kind, lambda saved, path: cls().setParams(**saved.code.load(path)))

    @short_tracebacks
    def _fit(self, dataset: DataFrame) -> M:
        if self._value(creator := next(iter(self._creator_keywords.values()))) is None:
            raise ArgumentError(f"{self._kind} needs {creator}=, which makes the model.")
        data_args = self._data_arguments(dataset)
        estimator_args = self._arguments_for(
            self._make_estimator, {**self._creator_keywords, **_ESTIMATOR_KEYWORDS}, "estimatorArgs"
        )
        with _one_fit_at_a_time():
            # The estimator is not shut down, so that the next fit can reuse its idle workers.
            # Otherwise they end when the estimator is garbage collected.
            estimator = self._make_estimator(**estimator_args)
            trainer = trainer_of(estimator)
            fit_args = self._arguments_for(estimator.fit, _FIT_KEYWORDS, "fitArgs")
            if fit_args.get("resume"):
                raise ArgumentError(
                    "A stage cannot resume, since a validator's fits would take each other's "
                    "checkpoints. Use the estimator's own fit for that."
                )
            parts = {"backend": estimator_args["backend"], "transform": fit_args.get("transform")}
            parts |= self._prediction_parts(trainer.spec.model_spec, estimator_args)
            predictor = self._predictor_class(PickledCode.of(parts))
            result = self._probe(predictor, dataset, estimator.seed, self._output_type(estimator))
            estimator.fit(**data_args, **fit_args)
            snapshot = trainer.snapshot_with_state()
        history = [
            {name: value if isinstance(value, int) else float(value) for name, value in row.items()}
            for row in snapshot.history
        ]
        weights = trainer.spec.framework.weights_of(snapshot)
        result = replace(result, snapshot=weights, history=history)
        # As in Spark, the model shares the stage's uid, so that one ParamMap applies to both.
        model = self._model_class(predictor, result)._resetUid(self.uid)
        return self._copyValues(model, {self.seed: estimator.seed})

    def _probe(
        self, predictor: StagePredictor, dataset: DataFrame, seed: int, output_type: str
    ) -> FitResult:
        """Runs the untrained model on one row, to learn its outputs and fail before training."""
        snapshot = Snapshot(seed=seed)
        output = spark.probe(dataset, *predictor.scoring(self, dataset, snapshot))
        if output is None:  # The estimator's fit will report that the data is empty.
            return FitResult(snapshot=snapshot, empty_outputs={}, inferred_output_type="values")
        outputs = {suffix: array[:0] for suffix, array in flatten_outputs(output).items()}
        output_type = output_type if are_class_scores(outputs) else "values"
        PredictionColumns.of(self, output_type).compute_for(dataset, outputs)
        return FitResult(snapshot=snapshot, empty_outputs=outputs, inferred_output_type=output_type)

    def _data_arguments(self, dataset: DataFrame) -> dict[str, Any]:
        """Returns the data and column arguments of the estimator's `fit`."""
        check_data_frame(dataset)
        if dataset.isStreaming:
            raise ArgumentError("fit needs a batch DataFrame. Its model can transform a stream.")
        weight, available = self._value("weightCol") or None, spark_columns.column_names(dataset)
        data = {
            "data": dataset,
            "feature_cols": resolve_columns(self, "featuresCol", dataset),
            "label_cols": resolve_columns(self, "labelCol", dataset),
            "weight_col": weight and check_column_name("weightCol", weight, available),
        }
        if not (indicator := self._value("validationIndicatorCol")):
            return data
        check_column_name("validationIndicatorCol", indicator, available)
        [field] = spark_columns.fields(dataset, [indicator])
        if (dtype := field.dataType.simpleString()) != "boolean":
            raise ArgumentError(
                f"validationIndicatorCol={indicator!r} is of type {dtype}. Cast it to boolean."
            )
        is_validation = functions.col(spark_columns.quote(indicator)).eqNullSafe(True)
        train, validation = dataset.where(~is_validation), dataset.where(is_validation)
        return data | {"data": train, "validation_data": validation}

    def _arguments_for(
        self, function: Callable[..., Any], keywords: Mapping[str, str], extras_param: str
    ) -> dict[str, Any]:
        """Collects a function's arguments from the Params in `keywords` and a dict of extras."""
        extras, reserved = self._value(extras_param) or {}, {**keywords, **_DATA_KEYWORDS}
        allowed = inspect.signature(function).parameters.keys() - {"data", "kwargs", *reserved}
        for keyword in extras:
            if keyword in reserved:
                raise ArgumentError(
                    f"{keyword} does not belong in {extras_param}. Set {reserved[keyword]}."
                )
            arguments.choice(f"A key of {extras_param}", keyword, sorted(allowed))
        values = {keyword: self._value(name) for keyword, name in keywords.items()}
        return {keyword: value for keyword, value in values.items() if value is not None} | extras

    def _prediction_parts(self, spec: Any, estimator_args: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what `StagePredictor.configure` needs. The keys are part of the stored format."""
        raise NotImplementedError

    def _output_type(self, estimator: Any) -> str:
        """Infers the outputType from the loss, which tells logits from probabilities and values."""
        raise NotImplementedError


@contextmanager
def _one_fit_at_a_time() -> Iterator[None]:
    """Waits for other stages' fits. The wait needs no limit, since each fit has its own timeout."""
    if not _FIT_LOCK.acquire(timeout=_WARN_AFTER_SECONDS):
        # Waiting is normal for a validator's own threads, but would puzzle a user on the main one.
        if threading.current_thread() is threading.main_thread():
            _LOG.warning("Waiting for another stage's fit, such as a stopped validator's.")
        _FIT_LOCK.acquire()
    try:
        yield
    finally:
        _FIT_LOCK.release()

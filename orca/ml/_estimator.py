"""The base class of the stages that train, TorchEstimator and KerasEstimator."""

from __future__ import annotations

import inspect
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, partial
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
from orca.learn._reporting.listener import FitListener
from orca.ml._model import BaseModel, FitResult
from orca.ml._params import (
    StageParams,
    as_callable,
    as_dict,
    as_string,
    checked_preprocessor,
    param,
    resolve_columns,
)
from orca.ml._persistence import StageReader, StageWriter, contents_of, params_in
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
    "preprocessor": "preprocessor",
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
# orca saves these Params and the creators itself. Spark saves all other Params, as JSON.
_OBJECT_PARAMS = (
    *("config", "callbacks", "batchTransform", "preprocessor", "estimatorArgs", "fitArgs"),
)


class BaseStage(Estimator[M], StageParams, MLReadable[Any], MLWritable):
    """A stage that trains by calling the `fit` of an orca estimator.

    Each framework's subclass adds the Params for its creators, and selects what predicting needs.
    """

    workersPerNode = param("workersPerNode", "the number of workers on each node", arguments.count)
    numWorkers = param(
        "numWorkers", "the total number of workers, instead of workersPerNode", arguments.count
    )
    backend = param("backend", "'ray' for the framework's own collectives, or 'horovod'", as_string)
    callbacks = param("callbacks", "a list of the framework's callbacks")
    batchTransform = param(
        "batchTransform",
        "a function that takes a batch as a dict of arrays by column name, and returns one",
        as_callable,
    )
    preprocessor = param(
        "preprocessor",
        "a TabularPreprocessor, which each fit learns from its training rows, or a function of a "
        "batch",
        checked_preprocessor,
    )
    estimatorArgs = param("estimatorArgs", "further arguments of from_torch or from_keras", as_dict)
    fitArgs = param("fitArgs", "further arguments of the estimator's fit", as_dict)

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
        names = [*_OBJECT_PARAMS, *self._creator_keywords.values()]
        contents = contents_of({name: self._value(name) for name in names if self.isSet(name)})
        return StageWriter(self, self._kind, contents, own_params=names)

    @classmethod
    def read(cls) -> MLReader[Self]:
        """Returns Spark's reader. Loading needs `OrcaContext.trust_saved_code = True`."""
        return StageReader(cls._kind, lambda saved, path: cls().setParams(**params_in(saved, path)))

    @short_tracebacks
    def _fit(self, dataset: DataFrame) -> M:
        if self._value(creator := next(iter(self._creator_keywords.values()))) is None:
            raise ArgumentError(
                f"{self._kind} has no model. Set {creator}= to a function that makes one."
            )
        data_args = self._data_arguments(dataset)
        estimator_args = self._arguments_for(
            self._make_estimator, {**self._creator_keywords, **_ESTIMATOR_KEYWORDS}, "estimatorArgs"
        )
        with _one_fit_at_a_time(), closing(_BeforeTraining()) as listener:
            # The estimator is not shut down, so that the next fit can reuse its idle workers.
            # Otherwise they end when the estimator is garbage collected.
            plain = trainer_of(self._make_estimator(**estimator_args))
            estimator = plain.spec.build(plain.store.snapshot, listeners=[listener])
            trainer = trainer_of(estimator)
            fit_args = self._arguments_for(estimator.fit, _FIT_KEYWORDS, "fitArgs")
            if fit_args.get("resume"):
                raise ArgumentError(
                    "A stage cannot resume, because the fits of a validator would take each "
                    "other's checkpoints. Remove resume from fitArgs, or use the estimator's fit."
                )
            transform = fit_args.get("transform")
            probe = cache(partial(self._probe, estimator, estimator_args, transform, dataset))
            if trainer.spec.awaits_fit:  # The model cannot be built before its preprocessor.
                listener.function = probe
            else:
                probe()
            estimator.fit(**data_args, **fit_args)
            predictor, result = probe()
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
        self, estimator: Any, estimator_args: Mapping[str, Any], transform: Any, dataset: DataFrame
    ) -> tuple[StagePredictor, FitResult]:
        """Runs the untrained model on one row, to learn its outputs and fail before training."""
        spec, snapshot = trainer_of(estimator).spec, Snapshot(seed=estimator.seed)
        parts = {"backend": estimator_args["backend"], "transform": transform}
        parts |= self._prediction_parts(spec.model_spec, estimator_args)
        predictor = self._predictor_class(PickledCode.of(parts), spec.fitted)
        output_type = self._output_type(estimator)
        output = spark.probe(dataset, *predictor.scoring(self, dataset, snapshot))
        if output is None:  # The estimator's fit will report that the data is empty.
            return predictor, FitResult(snapshot, {}, "values")
        outputs = {suffix: array[:0] for suffix, array in flatten_outputs(output).items()}
        output_type = output_type if are_class_scores(outputs) else "values"
        columns = PredictionColumns.of(self, output_type, predictor.class_names(self))
        columns.compute_for(dataset, outputs)
        return predictor, FitResult(snapshot, outputs, output_type)

    def _data_arguments(self, dataset: DataFrame) -> dict[str, Any]:
        """Returns the data and column arguments of the estimator's `fit`."""
        check_data_frame(dataset)
        if dataset.isStreaming:
            raise ArgumentError(
                "A stage cannot be fitted on a stream. Fit it on a batch DataFrame, and use the "
                "fitted model to transform the stream."
            )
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
                f"validationIndicatorCol={indicator!r} has the type {dtype}, but it must be "
                "boolean. Cast the column."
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
                    f"{keyword} does not belong in {extras_param}, because it has a Param of its "
                    f"own. Set {reserved[keyword]} instead."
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


class _BeforeTraining(FitListener):
    """Calls a function once the preprocessor has been fitted, and before the first step."""

    function: Callable[[], object] | None = None

    def on_attempt_start(self, snapshot: Snapshot) -> None:
        if self.function is not None:
            self.function()

    def close(self) -> None:
        self.function = None  # It refers to the estimator, which would otherwise stay in memory.


@contextmanager
def _one_fit_at_a_time() -> Iterator[None]:
    """Waits for other stages' fits. The wait needs no limit, since each fit has its own timeout."""
    if not _FIT_LOCK.acquire(timeout=_WARN_AFTER_SECONDS):
        # Waiting is normal for a validator's own threads, but would puzzle a user on the main one.
        if threading.current_thread() is threading.main_thread():
            _LOG.warning(
                "This fit is waiting, because another stage is still being fitted, perhaps by a "
                "validator that you interrupted. It will start when that fit ends."
            )
        _FIT_LOCK.acquire()
    try:
        yield
    finally:
        _FIT_LOCK.release()

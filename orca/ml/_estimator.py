"""A stage that trains, written once for every framework, over the framework's own estimator."""

from __future__ import annotations

import inspect
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Self, TypeVar

from pyspark.ml import Estimator
from pyspark.ml.util import MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import DataFrame, functions

from learn.errors import ArgumentError
from orca.data._blocks import transfer
from orca.data._convert import inputs, spark_columns
from orca.data._convert.selection import check_column_name
from orca.learn import _arguments as arguments
from orca.ml._code import Code
from orca.ml._model import BaseModel
from orca.ml._params import StageParams, function, mapping, param, text
from orca.ml._saving import Contents, Reader, Writer

M = TypeVar("M", bound=BaseModel)

# A fit builds its model on the driver too, under a random seed that the whole process shares. So
# the fits of a validator with parallelism > 1 take turns.
_TURN = threading.Lock()
_SILENT_SECONDS = 10.0

_LOG = logging.getLogger("orca")

# The Param behind each keyword that has one.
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


class BaseStage(Estimator[M], StageParams, MLReadable[Any], MLWritable):
    """A framework adds the Params of its creators, and says what predicting needs of them."""

    workersPerNode = param("workersPerNode", "the workers that share a node", arguments.count)
    numWorkers = param("numWorkers", "workers in all, in place of workersPerNode", arguments.count)
    backend = param("backend", "'ray' for the framework's own collectives, or 'horovod'", text)
    callbacks = param("callbacks", "a list of the framework's callbacks")
    batchTransform = param(
        "batchTransform", "maps a batch's dict of arrays, by column name, to the same", function
    )
    estimatorArgs = param("estimatorArgs", "more keywords for from_torch or from_keras", mapping)
    fitArgs = param("fitArgs", "more keywords for the estimator's fit", mapping)

    _kind: ClassVar[str]
    _model_class: type[M]
    _creators: ClassVar[Mapping[str, str]]  # as _ESTIMATOR_KEYWORDS. The model's is first.
    _factory: ClassVar[Callable[..., Any]]
    _pickled: ClassVar[tuple[str, ...]] = (
        "config",
        "callbacks",
        "batchTransform",
        "estimatorArgs",
        "fitArgs",
    )

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._setDefault(workersPerNode=1, backend="ray")
        self.setParams(**params)

    def write(self) -> MLWriter:
        """Spark's writer, with `overwrite()` and `save(path)`."""
        parts = {name: self._value(name) for name in self._pickled if self.isSet(name)}
        return Writer(self, self._kind, Contents(code=Code.of(parts), files={}, facts={}))

    @classmethod
    def read(cls) -> MLReader[Self]:
        """Spark's reader. Loading needs `OrcaContext.trust_saved_code = True`."""
        return Reader(cls._kind, lambda saved, source: cls().setParams(**saved.code.open(source)))

    def _fit(self, dataset: DataFrame) -> M:
        if self._value(creator := next(iter(self._creators.values()))) is None:
            raise ArgumentError(f"{self._kind} needs {creator}=, which makes the model.")
        data = self._data(dataset)
        factory = type(self)._factory
        settings = self._keywords(
            factory, {**self._creators, **_ESTIMATOR_KEYWORDS}, "estimatorArgs"
        )
        with _turn():
            # It is not shut down: its idle workers go to the next fit, or end soon after it.
            estimator = factory(**settings)
            call = self._keywords(estimator.fit, _FIT_KEYWORDS, "fitArgs")
            if call.get("resume"):
                raise ArgumentError(
                    "A stage cannot resume, since a validator's fits would take each other's "
                    "checkpoints. Use the estimator's own fit for that."
                )
            parts = {"backend": settings["backend"], "transform": call.get("transform")}
            model = self._model_class(Code.of(parts | self._parts(estimator, settings)))
            # As in Spark, so that a ParamMap for this stage applies to its model too.
            self._copyValues(model._resetUid(self.uid))._set(seed=estimator.seed)
            model._learn_outputs(dataset, estimator.seed, self._output_type(estimator))
            estimator.fit(**data, **call)
            snapshot = estimator._snapshot()
        model._fitted.snapshot = estimator._weights_of(snapshot)
        model._fitted.history = [
            {name: value if isinstance(value, int) else float(value) for name, value in row.items()}
            for row in snapshot.history
        ]
        return model

    def _data(self, dataset: DataFrame) -> dict[str, Any]:
        if not inputs.is_spark_frame(dataset):
            raise ArgumentError(f"A stage takes a Spark DataFrame, not a {type(dataset).__name__}.")
        transfer.check_session(dataset)
        if dataset.isStreaming:
            raise ArgumentError("fit needs a batch DataFrame. Its model can transform a stream.")
        weight, available = self._value("weightCol") or None, spark_columns.column_names(dataset)
        data = {
            "data": dataset,
            "feature_cols": self._columns("featuresCol", dataset),
            "label_cols": self._columns("labelCol", dataset),
            "weight_col": weight and check_column_name("weightCol", weight, available),
        }
        if not (indicator := self._value("validationIndicatorCol")):
            return data
        check_column_name("validationIndicatorCol", indicator, available)
        [field] = spark_columns.fields(dataset, [indicator])
        if (kind := field.dataType.simpleString()) != "boolean":
            raise ArgumentError(
                f"validationIndicatorCol={indicator!r} is of type {kind}. Cast it to boolean."
            )
        is_held_out = functions.col(spark_columns.quote(indicator)).eqNullSafe(True)
        held_out = dataset.where(is_held_out)
        return data | {"data": dataset.where(~is_held_out), "validation_data": held_out}

    def _keywords(
        self, call: Callable[..., Any], params: Mapping[str, str], more: str
    ) -> dict[str, Any]:
        """For a call, from these Params and from the dict in the Param `more`."""
        given, taken = self._value(more) or {}, {**params, **_DATA_KEYWORDS}
        free = inspect.signature(call).parameters.keys() - {"data", "kwargs", *taken}
        for keyword in given:
            if keyword in taken:
                raise ArgumentError(f"{keyword} does not belong in {more}. Set {taken[keyword]}.")
            arguments.choice(f"A key of {more}", keyword, sorted(free))
        values = {keyword: self._value(name) for keyword, name in params.items()}
        return {keyword: value for keyword, value in values.items() if value is not None} | given

    def _parts(self, estimator: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
        """What the model's `_predicting_with` takes. These names are part of the saved format."""
        raise NotImplementedError

    def _output_type(self, estimator: Any) -> str:
        """As the loss reads the model's output."""
        raise NotImplementedError


@contextmanager
def _turn() -> Iterator[None]:
    """Each fit before it ends or fails by its own timeout."""
    if not _TURN.acquire(timeout=_SILENT_SECONDS):
        if threading.current_thread() is threading.main_thread():  # so not a validator's own
            _LOG.warning("Waiting for another stage's fit, such as a stopped validator's.")
        _TURN.acquire()
    try:
        yield
    finally:
        _TURN.release()

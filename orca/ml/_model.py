"""A fitted stage, written once for every framework. It needs Spark, and never Ray."""

from __future__ import annotations

from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from pyspark.ml import Model
from pyspark.ml.util import MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import DataFrame

from learn.errors import ArgumentError
from learn.prediction.outputs import empty_array
from learn.runner import RunnerFactory
from learn.serialization import Serialized
from learn.state.snapshot import Snapshot
from orca._predict import spark
from orca._predict.scoring import ScoringSpec
from orca.data._blocks import transfer
from orca.data._convert import inputs, spark_columns
from orca.data._convert.selection import ColumnArguments
from orca.learn._recovery import last_fit
from orca.learn._reporting import history as _history
from orca.ml._code import Code
from orca.ml._head import Arrays, Head, HeadedScoring, are_scores, by_suffix
from orca.ml._params import StageParams
from orca.ml._saving import Contents, Reader, Writer


@dataclass(frozen=True, kw_only=True)
class Predicting:
    """How a framework predicts with what the user gave."""

    factory: RunnerFactory
    options: Serialized[Any]
    column_rules: dict[str, Any]  # for ColumnArguments
    row_by_row: bool = False


class BaseModel(Model, StageParams, MLReadable[Any], MLWritable):
    """A framework adds how it predicts, and its file of weights."""

    _kind: ClassVar[str]
    _weights_file: ClassVar[str]
    _fixed = (
        *("labelCol", "labelCols", "weightCol", "validationIndicatorCol"),
        *("epochs", "seed", "shuffle", "config"),
    )

    def __init__(self, code: Code, source: str = "The model") -> None:
        super().__init__()
        parts = code.open(source)
        # Without Horovod, a model that was trained on it still predicts, unless it asks for `hvd`.
        backend = parts["backend"] if find_spec("horovod") else "ray"
        self._code, self._predicting = code, self._predicting_with(parts, backend)
        self._batch_transform = parts["transform"]
        self._fitted = _Fitted(snapshot=Snapshot(seed=0))
        self._set(config=parts["config"])

    @property
    def history(self) -> pd.DataFrame:
        """The statistics of the fit, with a row for each epoch, indexed from 1."""
        return _history.frame(self._fitted.history)

    def write(self) -> MLWriter:
        """Spark's writer, with `overwrite()` and `save(path)`."""
        fitted = self._fitted
        outputs = [
            {"suffix": suffix, "shape": array.shape[1:], "text": array.dtype.kind in "OSU"}
            for suffix, array in fitted.sample.items()
        ]
        contents = Contents(
            code=self._code,
            files={self._weights_file: self._to_file(fitted.snapshot)},
            facts={"outputs": outputs, "outputType": fitted.output_type, "history": fitted.history},
        )
        return Writer(self, self._kind, contents)

    @classmethod
    def read(cls) -> MLReader[Self]:
        """Spark's reader. Loading needs `OrcaContext.trust_saved_code = True`."""
        return Reader(cls._kind, cls._of_contents)

    @classmethod
    def _of_contents(cls, contents: Contents, source: str) -> Self:
        model, facts = cls(contents.code, source), contents.facts
        model._fitted = _Fitted(
            snapshot=cls._from_file(contents.files[cls._weights_file], source),
            sample={
                output["suffix"]: empty_array(
                    tuple(output["shape"]), np.dtype(str if output["text"] else float)
                )
                for output in facts["outputs"]
            },
            output_type=facts["outputType"],
            history=facts["history"],
        )
        # Here, and not in a task: a creator in a module may have been edited since.
        model._predicting.factory.build_alone(model._fitted.snapshot, predict_only=True)
        return model

    def _transform(self, dataset: DataFrame) -> DataFrame:
        rows, head = self._rows(dataset), self._head()
        spark_columns.arrow_types(dataset.schema)  # of the columns that are carried through
        if not (sample := self._new_columns(dataset)):
            return dataset
        scoring = HeadedScoring(**vars(self._scoring(rows)), head=head)
        scoring = scoring.with_shapes_of(dict(self._fitted.sample))
        return spark.with_predictions(dataset, rows.selection.names, scoring, sample, None)

    def _learn_outputs(self, dataset: DataFrame, seed: int, by_loss: str) -> None:
        """From one row and the untrained model, so that what cannot work fails before training.

        They are kept, since a stream has no row to ask.
        """
        rows = self._rows(dataset)
        self._fitted = _Fitted(snapshot=Snapshot(seed=seed))
        output = spark.probe(dataset, rows.selection.names, self._scoring(rows))
        if output is None:  # fit will say that there are no rows
            return
        sample = {suffix: array[:0] for suffix, array in by_suffix(output).items()}
        self._fitted.sample = sample
        self._fitted.output_type = by_loss if are_scores(sample) else "values"
        self._new_columns(dataset)

    def _rows(self, dataset: DataFrame) -> inputs.TableInput:
        if not inputs.is_spark_frame(dataset):
            raise ArgumentError(f"A stage takes a Spark DataFrame, not a {type(dataset).__name__}.")
        transfer.check_session(dataset)
        columns = ColumnArguments(
            feature_cols=self._columns("featuresCol", dataset),
            transform=self._batch_transform,
            allow_nan=self._value("allowNan"),
            **self._predicting.column_rules,
        )
        # This refuses the fit's own columns in another order.
        metadata = self._fitted.snapshot.metadata
        columns = last_fit.with_last_columns(columns, metadata, labelled=False)
        return inputs.TableInput(dataset, columns, labelled=False)

    def _scoring(self, rows: inputs.TableInput) -> ScoringSpec:
        return ScoringSpec(
            factory=self._predicting.factory,
            snapshot=self._fitted.snapshot,
            selection=rows.serialized_selection,
            options=self._predicting.options,
            batch_size=1 if self._predicting.row_by_row else self._value("batchSize"),
            use_gpu=self._value("useGpu"),
        )

    def _head(self) -> Head:
        given = self._value("outputType")
        return Head(
            output_type=self._fitted.output_type if given == "auto" else given,
            threshold=self._value("threshold"),
            prediction=self._value("predictionCol"),
            raw=self._value("rawPredictionCol"),
            probability=self._value("probabilityCol"),
        )

    def _new_columns(self, dataset: DataFrame) -> dict[str, np.ndarray]:
        columns = self._head().columns(self._fitted.sample)
        taken = {name.lower() for name in dataset.columns}  # Spark does not tell cases apart
        if clashes := [name for name in columns if name.lower() in taken]:
            raise ArgumentError(
                f"The data has a column {clashes[0]!r} already. Drop it, or give the stage another "
                "predictionCol, rawPredictionCol or probabilityCol."
            )
        return columns

    @staticmethod
    def _predicting_with(parts: dict[str, Any], backend: str) -> Predicting:
        raise NotImplementedError

    @staticmethod
    def _to_file(snapshot: Snapshot) -> bytes:
        raise NotImplementedError

    @staticmethod
    def _from_file(content: bytes, source: str) -> Snapshot:
        raise NotImplementedError


@dataclass(kw_only=True)
class _Fitted:
    """What fit found. Copies of a model share it."""

    snapshot: Snapshot
    sample: Arrays = field(default_factory=dict)  # the model's outputs, with no rows
    output_type: str = "values"  # what "auto" stands for
    history: list[dict[str, float]] = field(default_factory=list)

"""Turns a model's outputs into the columns that Spark's evaluators read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from learn.errors import ArgumentError, DataError
from learn.prediction.outputs import Output, Ragged
from learn.prediction.scores import sigmoid, softmax
from learn.runner import Runner
from orca._predict.output_columns import check_no_name_clash
from orca._predict.scoring import ScoringSpec
from orca.ml._params import StageParams

Arrays = Mapping[str, Any]  # Maps the suffix of a column's name to a NumPy array or a Ragged.


def flatten_outputs(output: Output) -> dict[str, Any]:
    """Keys each array by the suffix that its column adds to predictionCol: '' for a single one."""
    if not isinstance(output, dict | list):
        return {"": output}
    named = list(output.items() if isinstance(output, dict) else enumerate(output))
    return {
        (f"_{key}" if len(named) > 1 else "") + suffix: array
        for key, member in named
        for suffix, array in flatten_outputs(member).items()
    }


def are_class_scores(outputs: Arrays) -> bool:
    """Returns whether there is one output, with a number or a fixed-length vector for each row."""
    if len(outputs) != 1 or isinstance(scores := outputs[""], Ragged):
        return False
    return scores.ndim <= 2 and scores.dtype.kind not in "OSU"


@dataclass(frozen=True, kw_only=True)
class PredictionColumns:
    """Computes the prediction, rawPrediction and probability columns from a model's outputs."""

    output_type: str  # Any value of the Param outputType except "auto".
    threshold: float
    # These are the columns' names. A column with an empty name is left out.
    prediction: str
    raw: str
    probability: str
    output: str | None = None  # The value of the Param output.
    class_names: Sequence[Sequence[str]] = ()  # For each label column, if the labels are text.

    @staticmethod
    def of(
        params: StageParams, inferred_output_type: str, class_names: Sequence[Sequence[str]]
    ) -> PredictionColumns:
        output_type = params.getOutputType()
        return PredictionColumns(
            output_type=inferred_output_type if output_type == "auto" else output_type,
            threshold=params.getThreshold(),
            prediction=params.getPredictionCol(),
            raw=params.getRawPredictionCol(),
            probability=params.getProbabilityCol(),
            output=params.getOutput(),
            class_names=class_names,
        )

    def compute_for(self, dataset: DataFrame, outputs: Arrays) -> dict[str, np.ndarray]:
        """Computes the columns, and raises if the DataFrame already has one of their names."""
        columns = self.compute(outputs)
        remedy = (
            "Drop it, or give the stage another predictionCol, rawPredictionCol or probabilityCol."
        )
        check_no_name_clash(list(columns), dataset.columns, remedy)
        return columns

    def compute(self, outputs: Arrays) -> dict[str, np.ndarray]:
        if self.output_type == "values":
            if self.output is not None:
                raise ArgumentError(
                    f"output={self.output!r} is for a classifier, and this model's outputType is "
                    "'values'. If it is a classifier, set outputType to what it returns, such as "
                    "'logits'. Otherwise set output to None."
                )
            if not self.prediction:
                return {}
            return {self.prediction + suffix: _squeeze(array) for suffix, array in outputs.items()}
        if not are_class_scores(outputs):
            shapes = ", ".join(
                f"{array.dtype}{list(array.shape[1:])}" for array in outputs.values()
            )
            raise ArgumentError(
                f"outputType={self.output_type!r} needs one output with a number or a list of "
                f"numbers for each row, but the model gives {shapes}. Use outputType='values'."
            )
        names = (self.raw, self.probability, self.prediction)
        if len(set(lowered := [name.lower() for name in names if name])) < len(lowered):
            raise ArgumentError(
                f"rawPredictionCol, probabilityCol and predictionCol must differ, but they are "
                f"{names}. Rename one of them."
            )
        scores = _squeeze(outputs[""]).astype(np.float64)
        raw, probs, prediction = self._classify(scores)
        if self.output == "probability":
            prediction = probs[:, 1] if scores.ndim == 1 else probs
        elif self.output == "class" and self.class_names:
            prediction = self._as_text(prediction, probs.shape[1] if prediction.ndim == 1 else 2)
        arrays = raw, probs, prediction
        return {name: array for name, array in zip(names, arrays, strict=True) if name}

    def _as_text(self, classes: np.ndarray, num_classes: int) -> np.ndarray:
        """Returns the names of these classes, with None for a row whose scores were NaN."""
        if other := set(map(len, self.class_names)) - {num_classes}:
            raise DataError(
                f"The model's output distinguishes {num_classes} classes, but the labels have "
                f"{other.pop()}. Size its last layer with config['num_classes']."
            )
        names = np.array([[*column, None] for column in self.class_names], object)
        numbers = np.nan_to_num(classes, nan=num_classes).astype(int)
        return names[0 if numbers.ndim == 1 else np.arange(len(names)), numbers]

    def _classify(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the raw predictions, the probabilities and the predicted classes."""
        is_logits = self.output_type.endswith("logits")
        if scores.ndim == 2 and self.output_type.startswith("multilabel"):
            probs = sigmoid(scores) if is_logits else scores
            return scores, probs, np.where(np.isnan(scores), np.nan, probs > self.threshold)
        if is_logits and scores.shape[1:] == (2,):
            # BinaryClassificationEvaluator ranks by the second entry, so that must be the margin.
            scores = scores[:, 1] - scores[:, 0]
        if scores.ndim == 1:
            raw = np.stack([-scores if is_logits else 1 - scores, scores], axis=1)
            probs = sigmoid(raw) if is_logits else raw
        else:
            raw, probs = scores, softmax(scores) if is_logits else scores
        is_binary = probs.shape[1] == 2
        classes = probs[:, 1] > self.threshold if is_binary else raw.argmax(axis=1)
        return raw, probs, np.where(np.isnan(raw).any(axis=1), np.nan, classes)


def _squeeze(array: np.ndarray) -> np.ndarray:
    return array[:, 0] if array.shape[1:] == (1,) else array


@dataclass(frozen=True, kw_only=True)
class StageScoringSpec(ScoringSpec):
    """Computes the stage's columns in the same pass over the rows that runs the model."""

    columns: PredictionColumns

    def outputs(self, runner: Runner, tables: Iterator[pa.Table]) -> Iterator[Output]:
        outputs = super().outputs(runner, tables)
        return (self.columns.compute(flatten_outputs(output)) for output in outputs)

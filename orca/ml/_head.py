"""Turns a model's outputs into the columns that Spark's evaluators read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from learn.errors import ArgumentError
from learn.prediction.outputs import Output, Ragged
from learn.runner import Runner
from orca._predict.scoring import ScoringSpec

OUTPUT_TYPES = (
    "auto",
    "values",
    "logits",
    "probabilities",
    "multilabel logits",
    "multilabel probabilities",
)

Arrays = Mapping[str, Any]  # Each is a NumPy array or a Ragged.


def by_suffix(output: Output) -> dict[str, Any]:
    """By what follows predictionCol in each one's name: nothing, if there is only one."""
    if not isinstance(output, dict | list):
        return {"": output}
    named = list(output.items() if isinstance(output, dict) else enumerate(output))
    return {
        (f"_{key}" if len(named) > 1 else "") + suffix: array
        for key, member in named
        for suffix, array in by_suffix(member).items()
    }


def are_scores(outputs: Arrays) -> bool:
    """Whether they are one number, or one list of numbers of a fixed length, for each row."""
    if len(outputs) != 1 or isinstance(scores := outputs[""], Ragged):
        return False
    return scores.ndim <= 2 and scores.dtype.kind not in "OSU"


@dataclass(frozen=True, kw_only=True)
class Head:
    output_type: str  # any but "auto"
    threshold: float
    prediction: str  # the columns' names. An empty one is left out.
    raw: str
    probability: str

    def columns(self, outputs: Arrays) -> dict[str, np.ndarray]:
        if self.output_type == "values":
            named = [(self.prediction + end, _flat(array)) for end, array in outputs.items()]
            return dict(named if self.prediction else ())
        if not are_scores(outputs):
            found = ", ".join(f"{array.dtype}{list(array.shape[1:])}" for array in outputs.values())
            raise ArgumentError(
                f"outputType={self.output_type!r} needs one output, of a number or a list of "
                f"numbers for each row, and the model gives {found}. Use outputType='values'."
            )
        names = (self.raw, self.probability, self.prediction)
        if len(set(lowered := [name.lower() for name in names if name])) < len(lowered):
            raise ArgumentError(
                f"rawPredictionCol, probabilityCol and predictionCol must differ, and are {names}."
            )
        arrays = self._classified(_flat(outputs[""]).astype(np.float64))
        return {name: array for name, array in zip(names, arrays, strict=True) if name}

    def _classified(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        is_logits = self.output_type.endswith("logits")
        if scores.ndim == 2 and self.output_type.startswith("multilabel"):
            chances = _sigmoid(scores) if is_logits else scores
            return scores, chances, np.where(np.isnan(scores), np.nan, chances > self.threshold)
        if is_logits and scores.shape[1:] == (2,):
            # BinaryClassificationEvaluator ranks by the second entry, so that must be the margin.
            scores = scores[:, 1] - scores[:, 0]
        if scores.ndim == 1:
            raw = np.stack([-scores if is_logits else 1 - scores, scores], axis=1)
            chances = _sigmoid(raw) if is_logits else raw
        else:
            raw, chances = scores, _softmax(scores) if is_logits else scores
        is_binary = chances.shape[1] == 2
        classes = chances[:, 1] > self.threshold if is_binary else raw.argmax(axis=1)
        return raw, chances, np.where(np.isnan(raw).any(axis=1), np.nan, classes)


def _flat(array: np.ndarray) -> np.ndarray:
    return array[:, 0] if array.shape[1:] == (1,) else array


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def _softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


@dataclass(frozen=True, kw_only=True)
class HeadedScoring(ScoringSpec):
    """The head runs in the model's own pass over the rows."""

    head: Head

    def outputs(self, runner: Runner, tables: Iterator[pa.Table]) -> Iterator[Output]:
        return (self.head.columns(by_suffix(each)) for each in super().outputs(runner, tables))

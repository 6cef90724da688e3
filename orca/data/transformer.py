"""Fits on all of the pandas shards, and transforms each. The results are Spark ML's."""

from __future__ import annotations

import datetime
import numbers
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any, Self

import numpy as np
import pandas as pd

from learn.errors import ArgumentError, DataError
from orca.data._shards import arrays
from orca.data._shards.frames import Frames
from orca.data._shards.moments import Moments
from orca.data._shards.stage import Stage
from orca.data.shard import SparkXShards

__all__ = ["MinMaxScaler", "StandardScaler", "StringIndexer"]


class _Transformer(ABC):
    def __init__(self, inputCol: Any) -> None:
        self.inputCol = inputCol
        self._fitted: Any = None

    def setInputCol(self, inputCol: Any) -> Self:
        """Also forgets what was fitted."""
        self.inputCol, self._fitted = inputCol, None
        return self

    def fit_transform(self, shard: SparkXShards) -> SparkXShards:
        """Learns from these shards, in place of any earlier ones, and transforms them."""
        frames, names = self._input(shard)
        if not frames.total:
            raise DataError(f"{frames.method} cannot fit on no rows. Check how they were made.")
        self._fitted = self._fit(frames, names)
        return shard._child(self._apply(frames, names))

    def transform(self, shard: SparkXShards) -> SparkXShards:
        """Applies what `fit_transform` learnt."""
        if self._fitted is None:
            raise ArgumentError(
                f"This {type(self).__name__} is not fitted. Call fit_transform on the training "
                "data first."
            )
        return shard._child(self._apply(*self._input(shard)))

    def _input(self, shard: SparkXShards) -> tuple[Frames, list[Hashable]]:
        if not isinstance(shard, SparkXShards):
            raise ArgumentError(
                f"{type(self).__name__} takes SparkXShards, not a {type(shard).__name__}. For a "
                "pandas DataFrame, call XShards.partition first."
            )
        frames = shard._frames(type(self).__name__)
        return frames, frames.names(self.inputCol, "inputCol")

    @abstractmethod
    def _fit(self, frames: Frames, names: list[Hashable]) -> Any: ...

    @abstractmethod
    def _apply(self, frames: Frames, names: list[Hashable]) -> Stage: ...


class StringIndexer(_Transformer):
    """Replaces each label by its rank in frequency, from 1. Ties go by the alphabet.

    Labels match by their text. A null or an unseen label becomes 0, or with
    `handleInvalid="error"` is refused.
    """

    def __init__(self, inputCol: Any, *, handleInvalid: str = "keep") -> None:
        if handleInvalid not in ("keep", "error"):
            raise ArgumentError(f'handleInvalid must be "keep" or "error", not {handleInvalid!r}.')
        super().__init__(inputCol)
        self.handleInvalid = handleInvalid

    def _fit(self, frames: Frames, names: list[Hashable]) -> list[dict[str, int]]:
        found = frames.gather(lambda frame: [_counts(frame[name]) for name in names])
        return [_ranks(parts) for parts in zip(*found, strict=True)]

    def _apply(self, frames: Frames, names: list[Hashable]) -> Stage:
        fitted, is_strict = self._fitted, self.handleInvalid == "error"

        def indexed(frame: pd.DataFrame) -> pd.DataFrame:
            frame = frame.copy(deep=False)
            for name, labels in zip(names, fitted, strict=True):
                values = frame[name]
                codes, distinct = _labels(values)
                ranks = [next((labels[s] for s in own if s in labels), 0) for own in distinct]
                indices = np.array([*ranks, 0], np.int64)[codes]  # a null's code is -1
                if is_strict and not indices.all():
                    raise DataError(
                        f"Column {name!r} has {values.tolist()[indices.argmin()]!r}, which is a "
                        'null or was not seen in fitting. Replace it, or use handleInvalid="keep".'
                    )
                frame[name] = indices
            return frame

        return frames.map(indexed)


class _Scaler(_Transformer):
    """Adds one column of float64 arrays. NaN is left out of the fit, and stays NaN."""

    def __init__(self, inputCol: Any, outputCol: Any) -> None:
        super().__init__(inputCol)
        self.outputCol = outputCol

    def setOutputCol(self, outputCol: Any) -> Self:
        """Names the new column. What was fitted stays."""
        self.outputCol = outputCol
        return self

    def _input(self, shard: SparkXShards) -> tuple[Frames, list[Hashable]]:
        if self.outputCol is None or not isinstance(self.outputCol, Hashable):
            raise ArgumentError(f"outputCol must name the one new column, not {self.outputCol!r}.")
        return super()._input(shard)

    def _fit(self, frames: Frames, names: list[Hashable]) -> Moments:
        return Moments.of_all(frames.gather(lambda frame: Moments.of(arrays.matrix(frame, names))))

    def _apply(self, frames: Frames, names: list[Hashable]) -> Stage:
        (origin, scale, offset), output = self._line(self._fitted), self.outputCol

        def scaled(frame: pd.DataFrame) -> pd.DataFrame:
            values = arrays.matrix(frame, names) if len(frame) else np.empty((0, len(scale)))
            if values.shape[1] != len(scale):
                raise DataError(
                    f"{names} have {values.shape[1]} values in a row, and had {len(scale)} in "
                    "fitting. Give arrays of the same length."
                )
            cells = list((values - origin) * scale + offset)
            frame = frame.copy(deep=False)
            frame[output] = pd.Series(cells, frame.index, dtype=object)
            return frame

        return frames.map(scaled)

    @abstractmethod
    def _line(self, moments: Moments) -> tuple[Any, np.ndarray, Any]:
        """The three terms of `(value - origin) * scale + offset`."""


class MinMaxScaler(_Scaler):
    """Maps each feature's range to [min, max], and a constant feature to the middle."""

    def __init__(
        self, min: float = 0.0, max: float = 1.0, inputCol: Any = None, outputCol: Any = None
    ) -> None:
        if not (isinstance(min, numbers.Real) and isinstance(max, numbers.Real) and min < max):
            raise ArgumentError(f"min must be a number below max, and they are {min!r}, {max!r}.")
        super().__init__(inputCol, outputCol)
        self.min: float = float(min)
        self.max: float = float(max)

    def _line(self, moments: Moments) -> tuple[Any, np.ndarray, Any]:
        spread = moments.high - moments.low
        offset = np.where(spread > 0, self.min, (self.min + self.max) / 2)
        return moments.low, _ratio(self.max - self.min, spread), offset


class StandardScaler(_Scaler):
    """Subtracts the mean, and divides by the sample's standard deviation, if so told."""

    def __init__(
        self,
        withMean: bool = False,
        withStd: bool = True,
        inputCol: Any = None,
        outputCol: Any = None,
    ) -> None:
        if not isinstance(withMean, bool) or not isinstance(withStd, bool):
            raise ArgumentError("withMean and withStd must be True or False. Name inputCol=.")
        super().__init__(inputCol, outputCol)
        self.withMean, self.withStd = withMean, withStd

    def _line(self, moments: Moments) -> tuple[Any, np.ndarray, Any]:
        scale = _ratio(1.0, moments.std) if self.withStd else np.ones_like(moments.mean)
        return moments.mean if self.withMean else 0.0, scale, 0.0


def _spellings(label: Any) -> tuple[str, ...]:
    """Its own text first. 1 is also 1.0, since a null turns a column of integers into floats."""
    if isinstance(label, bool | np.bool_):
        return str(label).lower(), str(label)  # Spark's, and pandas's
    if isinstance(label, numbers.Integral):
        return str(label), f"{label}.0"
    if isinstance(label, float | np.floating) and float(label).is_integer():
        return f"{int(label)}.0", str(int(label))
    if isinstance(label, datetime.datetime) and label.tzinfo:
        label = label.astimezone(datetime.UTC)
    return (str(label),)


def _labels(values: pd.Series) -> tuple[np.ndarray, list[tuple[str, ...]]]:
    """Each row's code, and each code's spellings."""
    try:
        codes, labels = pd.factorize(values)
    except TypeError as error:
        raise DataError(f"Column {values.name!r} must hold single labels: {error}.") from None
    # As a Python float, a float32's 0.1 would gain digits.
    own = labels.to_numpy() if labels.dtype.kind == "f" else labels.tolist()
    return codes, list(map(_spellings, own))


def _counts(values: pd.Series) -> list[tuple[tuple[str, ...], int]]:
    codes, labels = _labels(values)
    counts = np.bincount(codes[codes >= 0], minlength=len(labels))
    return list(zip(labels, counts.tolist(), strict=True))


def _ranks(parts: Iterable[list[tuple[tuple[str, ...], int]]]) -> dict[str, int]:
    """The index for each spelling. The texts "1" and "1.0" stay two labels."""
    found = [item for part in parts for item in part]
    texts = {own[0] for own, _ in found if len(own) == 1}
    counts: Counter[str] = Counter()
    aliases = {}
    for own, count in found:
        label = next((text for text in own if text in texts), min(own))
        counts[label] += count
        aliases.update(dict.fromkeys(own, label))
    ranked = sorted(counts, key=lambda label: (-counts[label], label))
    ranks = {label: rank for rank, label in enumerate(ranked, 1)}
    return {text: ranks[label] for text, label in aliases.items()} | ranks


def _ratio(above: float, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.zeros_like(below), where=below > 0)

"""pandas shards, seen as the one frame that they would make together."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from learn.errors import ArgumentError
from orca.data._shards import forms
from orca.data._shards.exchange import Piece
from orca.data._shards.stage import Stage, collect
from orca.data._shards.survey import FRAME

if TYPE_CHECKING:
    from pyspark import RDD


class Frames:
    """Lives on the driver. Functions that go to the executors must not refer to it."""

    def __init__(self, stage: Stage, method: str) -> None:
        self.stage = stage.steady()
        self.survey = self.stage.survey()
        self.method = method
        if others := [kind for kind in self.survey.kinds if kind != FRAME]:
            raise ArgumentError(
                f"{method} needs shards that are pandas DataFrames, and these are of type "
                f"{others[0]}. Convert them with transform_shard."
            )
        self.dtypes = forms.common(list(self.survey.forms))
        self.empty = forms.empty(self.dtypes)
        self.total = self.survey.total
        self.parts = max(1, len(self.survey.lengths))

    def names(self, given: Any, argument: str, *, at_least: int = 1) -> list[Hashable]:
        """One column's name or several, as a list."""
        is_one = isinstance(given, Hashable) and given in self.dtypes
        is_one = is_one or isinstance(given, str) or not isinstance(given, Iterable)
        names = [given] if is_one else list(given)
        for name in names:
            if not isinstance(name, Hashable) or name not in self.dtypes:
                raise ArgumentError(
                    f"{self.method}: {argument} names {name!r}, which is not a column. Choose "
                    f"from {list(self.dtypes)}."
                )
        if len(names) < at_least or len(set(names)) < len(names):
            raise ArgumentError(
                f"{self.method}: {argument} must name one or more columns, each once, not {names}."
            )
        return names

    def is_text(self, name: Hashable) -> bool:
        return any(c.is_text for form in self.survey.forms for c in form.columns if c.name == name)

    def pieces(self) -> RDD:
        """The shards that have rows, with the same columns and dtypes, and their rows' numbers."""
        dtypes, starts = self.dtypes, self.survey.starts

        def numbered(partition: int, frames: Iterable[pd.DataFrame]) -> Iterator[Piece]:
            start = starts[partition]
            for frame in frames:
                if len(frame):
                    yield Piece(forms.conform(frame, dtypes), np.arange(start, start + len(frame)))
                    start += len(frame)

        return self.stage.rdd.mapPartitionsWithIndex(numbered)

    def each(self, function: Callable[[pd.DataFrame], Any]) -> RDD:
        return self.pieces().map(lambda piece: function(piece.frame))

    def gather(self, function: Callable[[pd.DataFrame], Any]) -> list[Any]:
        """A small result from each shard that has rows."""
        return collect(self.each(function))

    def map(self, function: Callable[[pd.DataFrame], Any]) -> Stage:
        """Every shard, empty ones too, so that the result lines up with them."""
        conform = partial(forms.conform, dtypes=self.dtypes)
        return self.stage.map(lambda frame: function(conform(frame)))

    def result(self, frames: RDD, empty: pd.DataFrame, *others: Frames) -> Stage:
        """Computes a shuffle's frames, and makes their dtypes alike. No rows give `empty`."""
        stage = self.stage.then(frames, *(other.stage for other in others)).cache()
        made = Frames(stage, self.method)
        if not made.total:
            return Stage(frames.context.parallelize([empty], 1))
        layouts = {tuple(column[:2] for column in form.columns) for form in made.survey.forms}
        if len(layouts) == 1 and all(made.survey.shard_lengths):
            return stage
        return stage.then(made.each(lambda frame: frame))

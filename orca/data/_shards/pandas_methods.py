"""The methods of SparkXShards that treat pandas shards as one frame."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from learn.errors import ArgumentError
from orca.common import OrcaContext
from orca.data._shards import arrays, grouping, merging, reordering, rows, summaries
from orca.data._shards.frames import Frames

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from orca.data._shards.stage import Stage


def checked_count(argument: str, value: Any, least: int | None = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentError(f"{argument} must be a whole number, not {value!r}.")
    if least is not None and int(value) < least:
        raise ArgumentError(f"{argument} must be at least {least}, not {value}.")
    return int(value)


class PandasMethods(ABC):
    """Each gives what pandas gives on the concatenated shards, wherever they begin and end."""

    _stage: Stage

    @abstractmethod
    def _child(self, stage: Stage) -> Self: ...

    def _frames(self, method: str) -> Frames:
        return Frames(self._stage, method)

    def get_schema(self) -> dict[str, Any]:
        """{"columns", "dtypes"} of the concatenated frame."""
        empty = self._frames("get_schema").empty
        return {"columns": empty.columns, "dtypes": empty.dtypes}

    def select(self, cols: Any) -> Self:
        """Frames of these columns, also when given one name."""
        frames = self._frames("select")
        names = frames.names(cols, "cols")
        return self._child(frames.map(lambda frame: frame[names]))

    def partition_by(self, cols: Any, num_partitions: int | None = None) -> Self:
        """Puts all the rows that have one key into one shard, in their order."""
        if num_partitions is not None:
            num_partitions = checked_count("num_partitions", num_partitions)
        frames = self._frames("partition_by")
        return self._child(reordering.partition_by(frames, cols, num_partitions))

    def merge(self, right: Self, how: str = "inner", on: Any = None) -> Self:
        """Like `pandas.merge`: on the common columns by default, and null keys match."""
        if not isinstance(right, PandasMethods):
            raise ArgumentError(
                f"merge takes SparkXShards, not a {type(right).__name__}. For a pandas DataFrame, "
                "call XShards.partition first."
            )
        return self._child(merging.merge(self._frames("merge"), right._frames("merge"), how, on))

    def deduplicates(self) -> Self:
        """Keeps the first of each set of equal rows."""
        return self._child(reordering.deduplicate(self._frames("deduplicates")))

    def sort_values(self, col_names: Any = None, ascending: Any = True) -> Self:
        """A stable sort across all shards, by every column unless some are named."""
        return self._child(reordering.sort(self._frames("sort_values"), col_names, ascending))

    def group_by(self, columns: Any = (), agg: Any = "count", join: bool = False) -> Self:
        """A row for each group, or with `join` each row with its group's results beside it.

        `agg` is a function's name, a list of them, or a dict of either by column.
        """
        return self._child(grouping.group_by(self._frames("group_by"), columns, agg, join))

    def drop_missing_value(self) -> Self:
        """Drops each column that has a null in any shard."""
        frames = self._frames("drop_missing_value")
        whole = summaries.null_counts(frames).to_numpy() == 0
        return self._child(frames.map(lambda frame: frame.loc[:, whole]))

    def sample(
        self,
        frac: float,
        replace: bool = False,
        weights: Any = None,
        random_state: Any = None,
        axis: Any = 0,
    ) -> Self:
        """`round(frac * rows)` rows, drawn from all shards. `weights` is a column's name."""
        frames = self._frames("sample")
        return self._child(reordering.sample(frames, frac, replace, weights, random_state, axis))

    def sample_to_pdf(
        self,
        frac: float,
        replace: bool = False,
        weights: Any = None,
        random_state: Any = None,
        axis: Any = 0,
    ) -> pd.DataFrame:
        """The rows of `sample`, on the driver."""
        return self.sample(frac, replace, weights, random_state, axis).concat_to_pdf()

    def concat_to_pdf(self, axis: Any = 0) -> pd.DataFrame:
        """All the rows, on the driver."""
        return summaries.concat(self._stage, axis)

    def get_null_sum(self) -> pd.DataFrame:
        """A row for each column: its name in "col" and in the index, its nulls in "total"."""
        counts = summaries.null_counts(self._frames("get_null_sum"))
        return pd.DataFrame({"col": counts.index, "total": counts})

    def describe(self, cols: Any = None) -> pd.DataFrame:
        """Like `DataFrame.describe`, with exact quartiles."""
        return summaries.describe(self._frames("describe"), cols)

    def max_values(self, col_name: Any) -> Any:
        """The greatest value of a column, nulls aside."""
        return summaries.maximum(self._frames("max_values"), col_name)

    def unique(self) -> Any:
        """The distinct values of Series shards, in order of appearance."""
        return summaries.unique(self._stage)

    def assembleFeatureLabelCols(self, featureCols: Any, labelCols: Any = None) -> Self:
        """Shards of {"x": (rows, k), "y": (rows, m)}, or of "x" alone with no labels."""
        frames = self._frames("assembleFeatureLabelCols")
        roles = {"x": frames.names(featureCols, "featureCols")}
        if labels := frames.names([] if labelCols is None else labelCols, "labelCols", at_least=0):
            roles["y"] = labels

        def assembled(frame: pd.DataFrame) -> dict[str, Any]:
            return {role: arrays.matrix(frame, own) for role, own in roles.items()}

        stage = frames.stage.then(frames.each(assembled))
        if frames.stage.is_keyed and frames.total:  # zip needs the empty shards too
            (blank,) = stage.map(lambda shard: rows.take(shard, 0, 0)).take(1)
            stage = frames.map(lambda frame: assembled(frame) if len(frame) else dict(blank))
        return self._child(stage)

    def to_spark_df(self) -> DataFrame:
        """The rows in their order, without the index. Names become text, and NaN null."""
        from orca.data._shards.to_spark import to_spark_df

        return to_spark_df(self._frames("to_spark_df"), OrcaContext.get_spark_session())

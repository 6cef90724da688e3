"""Operations on pandas shards whose result comes back to the driver."""

from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

from learn.errors import ArgumentError, DataError
from orca.data._shards.frames.sharded_frame import ShardedFrame
from orca.data._shards.frames.shuffle import NumberedFrame
from orca.data._shards.shard_rdd import ShardRDD, collect
from orca.data._shards.stats import SERIES


def concat(shards: ShardRDD, axis: Any) -> Any:
    if axis not in (0, 1, "index", "columns"):
        raise ArgumentError(f"axis must be 0 or 1, not {axis!r}.")
    shards = shards.with_cache()
    if list(shards.stats().types) == [SERIES]:
        return pd.concat(shards.collect(), axis=axis)
    frames = ShardedFrame(shards, "concat_to_pdf")
    parts = collect(frames.nonempty()) if axis in (0, "index") else shards.collect()
    return pd.concat(parts or [frames.empty], axis=axis)


def null_counts(frames: ShardedFrame) -> pd.Series:
    counts = frames.collect(lambda frame: frame.isna().sum().to_numpy(np.int64))
    return pd.Series(sum(counts, np.zeros(len(frames.dtypes), np.int64)), frames.empty.columns)


def maximum(frames: ShardedFrame, col_name: Any) -> Any:
    (name,) = frames.column_names([col_name], "col_name")

    def max_as_series(values: pd.Series) -> pd.Series:
        """Returns the maximum in a Series, which keeps its dtype and is empty if all are null."""
        try:
            non_null = values.dropna()
            return pd.Series([non_null.max()] if len(non_null) else [], dtype=values.dtype)
        except (TypeError, ValueError) as error:
            raise DataError(
                f"Column {name!r} has no maximum: {error}. Convert its values to one type with "
                "transform_shard."
            ) from None

    maxima = frames.collect(lambda frame: max_as_series(frame[name]))
    return max_as_series(pd.concat(maxima or [frames.empty[name]])).max()


def unique(shards: ShardRDD) -> Any:
    shards = shards.with_cache()
    if any(name != SERIES for name in shards.stats().types):
        raise ArgumentError(
            "unique needs shards that are pandas Series. Choose a column first, as in "
            "shards['name'].unique()."
        )
    frames = ShardedFrame(shards.map(lambda values: values.drop_duplicates().to_frame(0)), "unique")
    parts = frames.collect(itemgetter(0))
    values = pd.concat(parts).unique() if parts else np.array([])
    return np.asarray(values) if isinstance(values.dtype, pd.StringDtype) else values


def describe(frames: ShardedFrame, cols: Any) -> pd.DataFrame:
    """Describes each column in one executor, because exact quartiles need all of its values."""
    names = frames.column_names(list(frames.dtypes) if cols is None else cols, "cols")
    template = frames.empty[names].describe()  # pandas chooses the columns and the statistics.
    if not frames.num_rows:
        return template
    names = list(template.columns)

    def split_columns(part: NumberedFrame) -> Iterator[tuple[int, Any]]:
        for position, name in enumerate(names):
            yield position, (part.row_numbers[0], part.frame[name].reset_index(drop=True))

    def describe_column(slices: Iterable[tuple[int, pd.Series]]) -> pd.Series:
        return pd.concat([values for _, values in sorted(slices, key=itemgetter(0))]).describe()

    columns = frames.numbered().flatMap(split_columns).groupByKey(len(names))
    results = collect(columns.values().map(describe_column))
    table = pd.concat([result.reindex(template.index) for result in results], axis=1)
    return table.set_axis(template.columns, axis=1)

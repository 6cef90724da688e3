"""`partition_by`, `deduplicates` and `group_by`, which bring equal keys into one partition."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from learn.errors import ArgumentError, DataError
from orca.data._shards.frames import keys, shuffle, sorting
from orca.data._shards.frames.sharded_frame import ShardedFrame
from orca.data._shards.frames.shuffle import NumberedFrame
from orca.data._shards.shard_rdd import ShardRDD

_PANDAS_FUNCTIONS = "count sum min max mean median std var first last nunique prod"
_FUNCTIONS: dict[str, Any] = {name: name for name in _PANDAS_FUNCTIONS.split()} | {
    "avg": "mean",
    "stddev": "std",
    "variance": "var",
    "count_distinct": "nunique",
    "countDistinct": "nunique",
    "collect_list": lambda values: values.dropna().tolist(),
    "collect_set": lambda values: values.dropna().drop_duplicates().tolist(),
}


class _Aggregation(NamedTuple):
    name: str  # of the output column
    column: Hashable = None
    function: Any = None  # None counts the rows


def partition_by(frames: ShardedFrame, cols: Any, num_partitions: int | None) -> ShardRDD:
    names = frames.column_names(cols, "cols")
    parts = shuffle.by_key(frames.numbered(), names, num_partitions or frames.num_partitions)
    # Every partition gets a shard, so that zip can pair two sides that are partitioned alike. The
    # empty one is a slice of a real shard, which also has the right type of index.
    slices = frames.shards.derive(frames.nonempty().map(lambda frame: frame.iloc[:0]))
    (empty,) = slices.take(1) or [frames.empty]
    shards = parts.mapPartitions(lambda group: [part.frame for part in group] or [empty.copy()])
    return frames.shards.derive(shards, is_keyed=True).cache()


def deduplicate(frames: ShardedFrame) -> ShardRDD:
    def drop_duplicates(part: NumberedFrame) -> NumberedFrame:
        return part.take(np.flatnonzero(~keys.to_hashable(part.frame).duplicated()))

    # Each shard drops its own first, so that a very frequent row does not flood one executor.
    parts = frames.numbered().map(drop_duplicates)
    parts = shuffle.by_key(parts, list(frames.dtypes), frames.num_partitions).map(drop_duplicates)
    ordered = shuffle.by_row_number(parts, frames.num_rows, frames.num_partitions)
    return frames.materialize(ordered, frames.empty)


def group_by(frames: ShardedFrame, columns: Any, agg: Any, join: bool) -> ShardRDD:
    """Aggregates by key. All rows of a group go to one executor, where pandas aggregates them."""
    names = frames.column_names(columns, "columns", optional=True)
    aggregations = _parse_agg(frames, names, agg)
    for name, _, _ in aggregations:
        if name in (frames.dtypes if join else names):
            raise ArgumentError(
                f"group_by would add {name!r}, which is a column already. Rename that column "
                "first, with transform_shard."
            )

    def aggregate(part: NumberedFrame) -> NumberedFrame:
        return NumberedFrame(_aggregate(part.frame, names, aggregations, join), part.row_numbers)

    empty = _aggregate(frames.empty, names, aggregations, join)
    parts = frames.numbered()
    if not join:  # Only the columns that are needed go through the shuffle.
        inputs = [column for _, column, function in aggregations if function is not None]
        needed = list(dict.fromkeys([*names, *inputs]))
        parts = parts.map(lambda part: NumberedFrame(part.frame[needed], part.row_numbers))
    parts = shuffle.by_key(parts, names, frames.num_partitions if names else 1).map(aggregate)
    if join:
        ordered = shuffle.by_row_number(parts, frames.num_rows, frames.num_partitions)
        return frames.materialize(ordered, empty)
    groups = frames.materialize(parts.map(lambda part: part.frame), empty)
    if not names:
        return groups
    groups = sorting.sort_values(ShardedFrame(groups, frames.method), names, True)
    return groups.map(lambda frame: frame.reset_index(drop=True))


def _parse_agg(frames: ShardedFrame, key_names: list[Hashable], agg: Any) -> list[_Aggregation]:
    if isinstance(agg, str) and agg == "count":
        return [_Aggregation("count")]
    if not isinstance(agg, Mapping):
        agg = {name: agg for name in frames.dtypes if name not in key_names}
    aggregations = []
    for column, functions in agg.items():
        for function in functions if isinstance(functions, list | tuple) else [functions]:
            if not isinstance(function, str) or function not in _FUNCTIONS:
                raise ArgumentError(
                    f"agg has {function!r}, which is not a known function. Choose from "
                    f"{', '.join(_FUNCTIONS)}."
                )
            if (column, function) == ("*", "count") and column not in frames.dtypes:
                aggregations.append(_Aggregation("count(1)"))
                continue
            frames.column_names([column], "agg")
            name = f"{'avg' if function == 'mean' else function}({column})"  # as Spark names it
            aggregations.append(_Aggregation(name, column, _FUNCTIONS[function]))
    if not aggregations:
        raise ArgumentError("group_by has no column to aggregate. Name one, or use agg='count'.")
    return aggregations


def _aggregate(
    frame: pd.DataFrame, key_names: list[Hashable], aggregations: list[_Aggregation], join: bool
) -> pd.DataFrame:
    index, frame = frame.index, frame.reset_index(drop=True)
    group_ids = np.zeros(len(frame), np.int64)
    if key_names:
        by_key = frame.groupby(key_names, dropna=False, observed=True, sort=False)
        group_ids = by_key.ngroup().to_numpy()
    groups, columns = frame.groupby(group_ids), {}
    for name, column, function in aggregations:
        try:
            columns[name] = groups.size() if function is None else groups[column].agg(function)
        except (TypeError, ValueError) as error:
            raise DataError(
                f"{name} cannot be computed: {error}. Give agg as a dict of the columns to use."
            ) from None
    results = pd.DataFrame(columns)  # one row for each group, in the order of their ids
    if join:
        per_row = results.take(group_ids).set_axis(frame.index)
        return pd.concat([frame, per_row], axis=1).set_axis(index)
    group_keys = frame[key_names].take(np.unique(group_ids, return_index=True)[1])
    return pd.concat([group_keys.reset_index(drop=True), results.reset_index(drop=True)], axis=1)

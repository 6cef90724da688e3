"""Sorts pandas shards across partitions, stably and with nulls last."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from learn.errors import ArgumentError
from orca.data._shards.frames import keys
from orca.data._shards.frames.sharded_frame import ShardedFrame
from orca.data._shards.frames.shuffle import NumberedFrame
from orca.data._shards.shard_rdd import ShardRDD, collect

if TYPE_CHECKING:
    from pyspark import RDD

_SAMPLES_PER_PARTITION = 100


def sort_values(frames: ShardedFrame, col_names: Any, ascending: Any) -> ShardRDD:
    col_names = list(frames.dtypes) if col_names is None else col_names
    names = frames.column_names(col_names, "col_names")
    flags = list(ascending) if isinstance(ascending, list | tuple) else [ascending] * len(names)
    if len(flags) != len(names) or any(flag not in (True, False) for flag in flags):
        raise ArgumentError(
            f"ascending must be True, False or one of them for each of {names}, not {ascending!r}."
        )
    ordered = sort_by(frames, lambda part: part.frame[names], list(map(bool, flags)))
    return frames.materialize(ordered, frames.empty)


def sort_by(
    frames: ShardedFrame, key: Callable[[NumberedFrame], pd.DataFrame], ascending: list[bool]
) -> RDD:
    """Returns an RDD of frames whose rows are sorted by the columns that `key` returns.

    As in Spark's `sortByKey`, a sample of the keys gives each partition a range of them.
    """
    num_partitions, ascending = frames.num_partitions, [*ascending, True]
    step = max(1, frames.num_rows // (num_partitions * _SAMPLES_PER_PARTITION))

    def sort_keys(part: NumberedFrame) -> pd.DataFrame:
        # The row's number breaks ties, which keeps the sort stable and the ranges even.
        columns = [key(part).reset_index(drop=True), pd.Series(part.row_numbers)]
        return pd.concat(columns, axis=1, ignore_index=True)

    samples = collect(frames.numbered().map(lambda part: sort_keys(part).iloc[::step]))
    if not samples:
        return frames.nonempty()
    sample = pd.concat(samples, ignore_index=True)
    quantiles = np.arange(1, num_partitions) * len(sample) // num_partitions
    bounds = sample.take(keys.argsort(sample, ascending)[quantiles])

    def split_by_range(part: NumberedFrame) -> list[tuple[int, Any]]:
        part_keys = sort_keys(part)
        groups = part_keys.groupby(keys.range_partitions(part_keys, bounds, ascending)).indices
        return [
            (int(target), (part.frame.take(positions), part_keys.take(positions)))
            for target, positions in groups.items()
        ]

    def sort_range(slices: Any) -> pd.DataFrame:
        frame, range_keys = map(pd.concat, zip(*slices, strict=True))
        return frame.take(keys.argsort(range_keys, ascending))

    ranges = frames.numbered().flatMap(split_by_range).groupByKey(num_partitions)
    return ranges.values().map(sort_range)

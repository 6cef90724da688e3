"""The driver's view of pandas shards as the one frame that they would make together."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from learn.errors import ArgumentError
from orca.data._shards.frames import schema
from orca.data._shards.frames.shuffle import NumberedFrame
from orca.data._shards.shard_rdd import ShardRDD, collect
from orca.data._shards.stats import FRAME

if TYPE_CHECKING:
    from pyspark import RDD


class ShardedFrame:
    """Computes and caches pandas shards, and gives access to them with their dtypes made equal.

    It cannot be pickled, so a function that runs in the executors must not refer to it.
    `method` is the name of the user's call, for error messages.
    """

    def __init__(self, shards: ShardRDD, method: str) -> None:
        self.shards = shards.with_cache()
        self.stats = self.shards.stats()
        self.method = method
        if other_types := [name for name in self.stats.types if name != FRAME]:
            raise ArgumentError(
                f"{method} needs shards that are pandas DataFrames, and these are of type "
                f"{other_types[0]}. Convert them with transform_shard."
            )
        self.dtypes = schema.common_dtypes(list(self.stats.schemas))
        self.empty = schema.conform(pd.DataFrame(), self.dtypes)  # the columns, with no rows
        self.num_rows = self.stats.num_rows
        self.num_partitions = max(1, len(self.stats.lengths))

    def column_names(self, given: Any, argument: str, *, optional: bool = False) -> list[Hashable]:
        """Checks an argument that names one column or several, and returns them as a list."""
        if optional and given is None:
            return []
        is_column = isinstance(given, Hashable) and given in self.dtypes
        is_single = is_column or isinstance(given, str) or not isinstance(given, Iterable)
        names = [given] if is_single else list(given)
        for name in names:
            if not isinstance(name, Hashable) or name not in self.dtypes:
                raise ArgumentError(
                    f"{self.method}: {argument} names {name!r}, which is not a column. Choose "
                    f"from {list(self.dtypes)}."
                )
        if not (names or optional) or len(set(names)) < len(names):
            raise ArgumentError(
                f"{self.method}: {argument} must name one or more columns, each once, not {names}."
            )
        return names

    def is_text(self, name: Hashable) -> bool:
        columns = (column for shard in self.stats.schemas for column in shard.columns)
        return any(column.is_text for column in columns if column.name == name)

    def numbered(self) -> RDD:
        """Returns an RDD with a `NumberedFrame` for each shard that has rows."""
        dtypes, offsets = self.dtypes, self.stats.partition_offsets

        def number_rows(index: int, frames: Iterable[pd.DataFrame]) -> Iterator[NumberedFrame]:
            offset = offsets[index]
            for frame in frames:
                if len(frame):
                    row_numbers = np.arange(offset, offset + len(frame))
                    yield NumberedFrame(schema.conform(frame, dtypes), row_numbers)
                    offset += len(frame)

        return self.shards.rdd.mapPartitionsWithIndex(number_rows)

    def nonempty(self) -> RDD:
        """Returns an RDD of the frames that have rows."""
        return self.numbered().map(lambda part: part.frame)

    def collect(self, function: Callable[[pd.DataFrame], Any]) -> list[Any]:
        """Applies a function to each frame that has rows, and brings the results to the driver."""
        return collect(self.nonempty().map(function))

    def map(self, function: Callable[[pd.DataFrame], Any]) -> ShardRDD:
        """Applies a function to every frame, empty ones too, so that the results line up."""
        dtypes = self.dtypes
        return self.shards.map(lambda frame: function(schema.conform(frame, dtypes)))

    def materialize(self, frames: RDD, empty: pd.DataFrame, *others: ShardedFrame) -> ShardRDD:
        """Computes an operation's output, drops its empty frames and makes its dtypes equal.

        If no row is left, the only shard is `empty`. `others` are the operation's other inputs.
        """
        shards = self.shards.derive(frames, *(other.shards for other in others)).cache()
        output = ShardedFrame(shards, self.method)
        if not output.num_rows:
            return shards.derive(frames.context.parallelize([empty], 1))
        distinct_dtypes = {
            tuple((column.name, column.dtype) for column in shard.columns)
            for shard in output.stats.schemas
        }
        if len(distinct_dtypes) == 1 and all(output.stats.shard_lengths):
            return shards
        return shards.derive(output.nonempty())

"""The sizes and types of shards, which the executors compute and send to the driver."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import pandas as pd

from orca.data._shards import rows
from orca.data._shards.frames.schema import FrameSchema

FRAME, SERIES = "DataFrame", "Series"
_KNOWN_TYPES = (pd.DataFrame, pd.Series, dict, tuple, list)  # a subclass counts as its base


@dataclass
class ShardStats:
    # For each partition, the length of each of its shards.
    lengths: list[list[int]] = field(default_factory=list)
    # The names of the shards' types and the schemas of the pandas ones, as ordered sets.
    types: dict[str, None] = field(default_factory=dict)
    schemas: dict[FrameSchema, None] = field(default_factory=dict)
    # The values of `len(shard)` among the shards that are tuples or lists.
    sequence_lengths: set[int] = field(default_factory=set)
    # Whether every shard is made of arrays that have one length.
    all_have_rows: bool = True
    # Whether every shard is a frame, a Series or an {"x", "y"} dict of rows.
    all_tables: bool = True
    # Whether every shard is a list whose items are its rows.
    all_plain_lists: bool = True
    # The total length if each tuple or list of arrays counts as one example.
    num_examples: int = 0

    @staticmethod
    def of(partition: Iterable[Any]) -> ShardStats:
        """Computes the statistics of one partition's shards."""
        stats = ShardStats(lengths=[[]])
        for shard in partition:
            stats.add(shard)
        return stats

    @staticmethod
    def merge(partitions: Iterable[ShardStats]) -> ShardStats:
        merged = ShardStats()
        for stats in partitions:
            merged.lengths += stats.lengths
            merged.types |= stats.types
            merged.schemas |= stats.schemas
            merged.sequence_lengths |= stats.sequence_lengths
            merged.all_have_rows &= stats.all_have_rows
            merged.all_tables &= stats.all_tables
            merged.all_plain_lists &= stats.all_plain_lists
            merged.num_examples += stats.num_examples
        return merged

    def add(self, shard: Any) -> None:
        """Counts one more shard of the last partition."""
        shard_type = next((base for base in _KNOWN_TYPES if isinstance(shard, base)), type(shard))
        is_sequence = shard_type in (tuple, list)
        self.types[shard_type.__name__] = None
        if shard_type in (pd.DataFrame, pd.Series):
            self.schemas[FrameSchema.of(shard)] = None
        if is_sequence:
            self.sequence_lengths.add(len(shard))
        num_rows = rows.count(shard)
        length = _length_without_rows(shard) if num_rows is None else num_rows
        self.lengths[-1].append(length)
        self.all_have_rows &= num_rows is not None
        self.all_tables &= _is_table(shard)
        self.all_plain_lists &= rows.is_plain_list(shard)
        is_example = is_sequence and (num_rows is not None or rows.is_ragged(shard))
        self.num_examples += 1 if is_example else length

    @property
    def shard_lengths(self) -> list[int]:
        return [length for partition in self.lengths for length in partition]

    @property
    def shards_per_partition(self) -> list[int]:
        return [len(partition) for partition in self.lengths]

    @property
    def num_shards(self) -> int:
        return sum(self.shards_per_partition)

    @property
    def num_rows(self) -> int:
        return sum(self.shard_lengths)

    @property
    def partition_offsets(self) -> list[int]:
        """The number of each partition's first row among all the rows."""
        return list(accumulate(map(sum, self.lengths), initial=0))


def _is_table(shard: Any) -> bool:
    if isinstance(shard, dict) and "x" in shard:
        return rows.count([shard[key] for key in "xy" if key in shard]) is not None
    return isinstance(shard, pd.DataFrame | pd.Series)


def _length_without_rows(shard: Any) -> int:
    """Returns the length of a shard that is not made of arrays. A single record counts as one."""
    if isinstance(shard, tuple | dict | str | bytes):
        return 1
    try:
        return len(shard)
    except TypeError:
        return 1

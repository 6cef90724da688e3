"""`len`, `head`, `repartition` and `zip` for shards of any type. All keep the order of the rows."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from learn.errors import ArgumentError, DataError
from orca.data._shards import rows
from orca.data._shards.frames.sharded_frame import ShardedFrame
from orca.data._shards.shard_rdd import ShardKind, ShardRDD, collect
from orca.data._shards.stats import FRAME

if TYPE_CHECKING:
    from pyspark import RDD


def length(shards: ShardRDD) -> int:
    stats = shards.stats()
    if shards.can_slice():
        return stats.num_rows
    return stats.num_shards if shards.holds_examples else stats.num_examples


def head(shards: ShardRDD, count: int) -> Any:
    shards = shards.with_cache()
    stats = shards.stats()
    if not stats.types:
        raise DataError(
            "There are no shards, so head has no rows to return. Check how they were made."
        )
    if not shards.can_slice():
        raise ArgumentError(
            "head needs shards of rows, such as arrays or DataFrames. To get whole shards of any "
            "kind, call take."
        )
    count = max(0, stats.num_rows + count) if count < 0 else count
    # The first shard is read even for no rows, because the result needs its columns.
    first_shards = _with_row_offsets(shards).filter(lambda item: item[0] < max(count, 1))
    slices = first_shards.map(lambda item: rows.take(item[1], 0, count - item[0]))
    return rows.concat(collect(slices))


def repartition(shards: ShardRDD, num_partitions: int) -> ShardRDD:
    shards = shards.with_cache()
    stats = shards.stats()
    if stats.types and stats.all_plain_lists and not shards.holds_examples:
        arrays = shards.map(lambda items: np.fromiter(items, object, len(items)))
        return arrays.derive(_reslice_evenly(arrays, num_partitions).map(list))
    if shards.can_slice():
        return shards.derive(_reslice_evenly(shards, num_partitions), origin=shards.kind())
    may_be_ragged = "dict" in stats.types and not shards.holds_examples
    if may_be_ragged and collect(shards.rdd.filter(rows.is_ragged).map(bool)):
        raise DataError(
            "A shard's arrays differ in their number of rows, so it cannot be cut. Make them "
            "equal with transform_shard."
        )
    shards_per_partition = _even_sizes(stats.num_shards, num_partitions)
    return shards.derive(_move_whole(shards, shards_per_partition), origin=shards.kind())


def zip_shards(left: ShardRDD, right: ShardRDD) -> ShardRDD:
    """Returns pairs of shards, after slicing or moving one side so that it matches the other."""
    left, right = left.with_cache(), right.with_cache()
    left_stats, right_stats = left.stats(), right.stats()
    left_rdd, right_rdd = left.rdd, right.rdd
    can_slice = left.can_slice() and right.can_slice()
    are_keyed = left.is_keyed and right.is_keyed
    have_same_layout = left_stats.shards_per_partition == right_stats.shards_per_partition

    if are_keyed:
        if not have_same_layout:
            raise ArgumentError(
                "After partition_by, zip pairs shards by partition, but one side has "
                f"{left_stats.num_shards} shards in {len(left_stats.lengths)} partitions and the "
                f"other has {right_stats.num_shards} in {len(right_stats.lengths)}. Give both the "
                "same num_partitions, or use merge."
            )
    elif can_slice and left_stats.num_rows == right_stats.num_rows:
        if left_stats.lengths != right_stats.lengths:
            if right.is_keyed:  # Slicing it would move rows out of their key's partition.
                left_rdd = _reslice(left, right_stats.lengths)
            else:
                right_rdd = _reslice(right, left_stats.lengths)
    elif left_stats.num_shards != right_stats.num_shards:
        raise ArgumentError(
            "zip needs as many rows or as many shards on both sides, but one side has "
            f"{left_stats.num_rows} rows in {left_stats.num_shards} shards and the other has "
            f"{right_stats.num_rows} in {right_stats.num_shards}. To match rows by a key, use "
            "merge."
        )
    elif not have_same_layout:
        right_rdd = _move_whole(right, left_stats.shards_per_partition)

    kinds = {left.kind(), right.kind()}
    kind = ShardKind.EXAMPLES if ShardKind.EXAMPLES in kinds else ShardKind.UNKNOWN
    if can_slice and ShardKind.ROWS in kinds:
        kind = ShardKind.UNKNOWN if are_keyed else ShardKind.ROWS  # keyed rows do not line up
    # RDD.zip needs both sides to be pickled in equal batches, so it gets one list per partition.
    lists = left_rdd.glom().zip(right_rdd.glom())
    pairs = lists.flatMap(lambda sides: zip(*sides, strict=True))
    return left.derive(pairs, right, origin=kind, is_keyed=left.is_keyed or right.is_keyed)


def _with_row_offsets(shards: ShardRDD) -> RDD:
    """Returns (number of its first row, shard) for each shard with rows, or for all if none has."""
    stats = shards.stats()
    if list(stats.types) == [FRAME] and stats.num_rows:
        numbered = ShardedFrame(shards, "repartition").numbered()  # also makes the dtypes agree
        return numbered.map(lambda part: (int(part.row_numbers[0]), part.frame))
    offsets, lengths, keeps_empty = stats.partition_offsets, stats.lengths, not stats.num_rows

    def add_offsets(index: int, partition: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        offset = offsets[index]
        for shard, size in zip(partition, lengths[index], strict=True):
            if size or keeps_empty:
                yield offset, shard
            offset += size

    return shards.rdd.mapPartitionsWithIndex(add_offsets)


def _reslice_evenly(shards: ShardRDD, num_partitions: int) -> RDD:
    sizes = _even_sizes(shards.stats().num_rows, num_partitions)
    # No shard is empty, except the first when there are no rows at all: it keeps the columns.
    lengths = [[size] if size or index == 0 else [] for index, size in enumerate(sizes)]
    return _reslice(shards, lengths)


def _reslice(shards: ShardRDD, lengths: list[list[int]]) -> RDD:
    """Returns the same rows in new shards. `lengths[p]` has those of partition p's shards."""
    partition_of = [index for index, sizes in enumerate(lengths) for _ in sizes]
    sizes = [size for partition in lengths for size in partition]
    bounds = list(accumulate(sizes, initial=0))
    empty_targets = [target for target, size in enumerate(sizes) if not size]

    def to_slices(item: tuple[int, Any]) -> Iterator[tuple[tuple[int, int], Any]]:
        """Yields ((number of the new shard, number of the first row), slice)."""
        start, shard = item
        stop = start + (rows.count(shard) or 0)
        for target in range(bisect_right(bounds, start) - 1, len(sizes)):
            low, high = max(start, bounds[target]), min(stop, bounds[target + 1])
            if low >= stop:
                break
            if low < high:
                yield (target, low), rows.take(shard, low - start, high - start)
        if start == 0:
            for target in empty_targets:
                yield (target, 0), rows.take(shard, 0, 0)

    def to_shards(slices: Iterable[tuple[tuple[int, int], Any]]) -> Iterator[Any]:
        for _, group in groupby(slices, key=lambda item: item[0][0]):
            yield rows.concat([part for _, part in group])

    slices: RDD = _with_row_offsets(shards).flatMap(to_slices)
    slices = slices.repartitionAndSortWithinPartitions(len(lengths), lambda k: partition_of[k[0]])
    return slices.mapPartitions(to_shards)


def _move_whole(shards: ShardRDD, shards_per_partition: list[int]) -> RDD:
    """Returns the same shards, unsliced and in order, with so many in each partition."""
    starts = list(accumulate(shards.stats().shards_per_partition, initial=0))
    ends = list(accumulate(shards_per_partition))
    numbered: RDD = shards.rdd.mapPartitionsWithIndex(lambda n, part: enumerate(part, starts[n]))
    moved = numbered.repartitionAndSortWithinPartitions(len(ends), lambda n: bisect_right(ends, n))
    return moved.values()


def _even_sizes(total: int, parts: int) -> list[int]:
    return [stop - start for start, stop in pairwise(rows.even_bounds(total, parts))]

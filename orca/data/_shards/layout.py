"""Changes where shards begin and end, and keeps the order of their rows."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from learn.errors import ArgumentError, DataError
from orca.data._shards import exchange, rows
from orca.data._shards.contents import Contents, Holds
from orca.data._shards.frames import Frames
from orca.data._shards.stage import Stage, collect
from orca.data._shards.survey import FRAME

if TYPE_CHECKING:
    from pyspark import RDD


def length(stage: Stage, contents: Contents) -> int:
    survey = stage.survey()
    if contents.has_rows(survey):
        return survey.total
    return len(survey.shard_lengths) if contents.are_records else survey.uncut_total


def repartition(stage: Stage, parts: int, contents: Contents) -> tuple[Stage, Holds]:
    stage = stage.steady()
    survey = stage.survey()
    holds = contents.kept(survey)
    if survey.kinds and survey.are_plain_lists and not contents.are_records:
        arrays = stage.map(lambda items: np.fromiter(items, object, len(items)))
        return _evenly_cut(arrays, parts).map(list), holds
    if not contents.has_rows(survey):
        may_be_ragged = "dict" in survey.kinds and not contents.are_records
        if may_be_ragged and collect(stage.rdd.filter(rows.is_ragged).map(bool)):
            raise DataError(
                "A shard's arrays differ in their number of rows, so it cannot be cut. Make them "
                "equal with transform_shard."
            )
        counts = _sizes(rows.even_bounds(len(survey.shard_lengths), parts))
        return stage.then(_moved(stage, counts)), holds
    return _evenly_cut(stage, parts), holds


def pair(left: Stage, right: Stage, ours: Contents, theirs: Contents) -> tuple[Stage, Holds]:
    left, right = left.steady(), right.steady()
    own, other = left.survey(), right.survey()
    counts = list(map(len, own.lengths))
    are_tables = ours.has_rows(own) and theirs.has_rows(other)
    sides = {ours.kept(own), theirs.kept(other)}
    holds = Holds.EXAMPLES if Holds.EXAMPLES in sides else Holds.UNKNOWN
    if are_tables and Holds.ROWS in sides:
        holds = Holds.ROWS
    if left.is_keyed and right.is_keyed:
        if counts != list(map(len, other.lengths)):
            raise ArgumentError(
                f"After partition_by, zip pairs shards by partition, and has {sum(counts)} shards "
                f"in {len(counts)} partitions and {len(other.shard_lengths)} in "
                f"{len(other.lengths)}. Give both the same num_partitions, or use merge."
            )
        holds = Holds.UNKNOWN if holds is Holds.ROWS else holds  # their rows do not line up
    elif are_tables and own.total == other.total and own.lengths != other.lengths:
        if right.is_keyed:  # cutting it would part rows from their key
            left = _recut(left, other.lengths)
        else:
            right = _recut(right, own.lengths)
    elif sum(counts) != len(other.shard_lengths):
        raise ArgumentError(
            f"zip needs as many rows or as many shards on both sides, and has {own.total} rows in "
            f"{sum(counts)} shards and {other.total} in {len(other.shard_lengths)}. To match rows "
            "by a key, use merge."
        )
    elif counts != list(map(len, other.lengths)):
        right = right.then(_moved(right, counts))
    # A list for each partition, since RDD.zip also needs both sides to be pickled in equal batches.
    lists = left.rdd.glom().zip(right.rdd.glom())
    pairs = lists.flatMap(lambda both: zip(*both, strict=True))
    return left.then(pairs, right, is_keyed=left.is_keyed or right.is_keyed), holds


def head(stage: Stage, count: int, contents: Contents) -> Any:
    stage = stage.steady()
    survey = stage.survey()
    if survey.kinds and not contents.has_rows(survey):
        raise ArgumentError("head needs shards of rows. For whole shards of any kind, call take.")
    count = max(0, survey.total + count) if count < 0 else count
    if not survey.kinds:
        raise DataError("There are no shards, and so no first rows. Check how they were made.")
    firsts = _numbered(stage).filter(lambda item: item[0] < max(count, 1))
    return rows.concat(collect(firsts.map(lambda item: rows.take(item[1], 0, count - item[0]))))


def _numbered(stage: Stage) -> RDD:
    """(first row's number, shard) for the shards with rows, or for all if none has any."""
    survey = stage.survey()
    if list(survey.kinds) == [FRAME] and survey.total:
        return Frames(stage, "repartition").pieces().map(lambda p: (int(p.numbers[0]), p.frame))
    starts, lengths, total = survey.starts, survey.lengths, survey.total

    def numbered(partition: int, shards: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        start = starts[partition]
        for shard, size in zip(shards, lengths[partition], strict=True):
            if size or not total:
                yield start, shard
            start += size

    return stage.rdd.mapPartitionsWithIndex(numbered)


def _evenly_cut(stage: Stage, parts: int) -> Stage:
    sizes = _sizes(rows.even_bounds(stage.survey().total, parts))
    # No shard is empty, but for one that keeps the columns when there are no rows.
    return _recut(stage, [[size] if size or not n else [] for n, size in enumerate(sizes)])


def _recut(stage: Stage, lengths: list[list[int]]) -> Stage:
    """The same rows, in partitions of shards of these lengths."""
    homes = [partition for partition, own in enumerate(lengths) for _ in own]
    bounds = list(accumulate((size for own in lengths for size in own), initial=0))
    empties = [number for number, size in enumerate(_sizes(bounds)) if not size]

    def cut(item: tuple[int, Any]) -> Iterator[tuple[int, Any]]:
        start, shard = item
        stop = start + (rows.count(shard) or 0)
        for number in range(bisect_right(bounds, start) - 1, len(homes)):
            low, high = max(start, bounds[number]), min(stop, bounds[number + 1])
            if low >= stop:
                break
            if low < high:
                yield homes[number], (number, low, rows.take(shard, low - start, high - start))
        for number in empties if start == 0 else ():
            yield homes[number], (number, 0, rows.take(shard, 0, 0))

    def joined(parcels: list[Any]) -> list[Any]:
        shards: dict[int, list[Any]] = {}
        for number, _, part in sorted(parcels, key=lambda parcel: parcel[:2]):
            shards.setdefault(number, []).append(part)
        return list(map(rows.concat, shards.values()))

    return stage.then(exchange.deliver(_numbered(stage).flatMap(cut), len(lengths)).flatMap(joined))


def _moved(stage: Stage, counts: list[int]) -> RDD:
    """The same shards, whole, with so many in each partition."""
    starts = list(accumulate(map(len, stage.survey().lengths), initial=0))
    ends = list(accumulate(counts))

    def addressed(partition: int, shards: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        for number, shard in enumerate(shards, starts[partition]):
            yield bisect_right(ends, number), (number, shard)

    parcels = exchange.deliver(stage.rdd.mapPartitionsWithIndex(addressed), len(counts))
    return parcels.flatMap(lambda own: [shard for _, shard in sorted(own, key=lambda p: p[0])])


def _sizes(bounds: list[int]) -> list[int]:
    return [stop - start for start, stop in pairwise(bounds)]

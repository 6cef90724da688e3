"""Sends the rows of pandas shards through Spark's shuffle in slices, and restores their order.

Spark moves and groups the data. This module only chooses each row's partition, for a whole frame at
a time. A shuffle of single rows would run Python for each of them, and one through Spark SQL would
lose pandas' index, dtypes and object cells.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from orca.data._shards.frames import keys

if TYPE_CHECKING:
    from pyspark import RDD


class NumberedFrame(NamedTuple):
    """Some rows, with the position that each has among the rows of all shards."""

    frame: pd.DataFrame
    row_numbers: np.ndarray

    def take(self, positions: np.ndarray) -> NumberedFrame:
        return NumberedFrame(self.frame.take(positions), self.row_numbers[positions])


Partitioner = Callable[[NumberedFrame], np.ndarray]  # returns the partition of each row


def by_key(parts: RDD, names: list[Hashable], num_partitions: int) -> RDD:
    """Brings rows with equal keys together, as at most one `NumberedFrame` in each partition."""
    return _shuffle(parts, hash_partitioner(names, num_partitions), num_partitions)


def by_row_number(parts: RDD, num_rows: int, num_partitions: int) -> RDD:
    """Returns plain frames whose rows are back in the order of their numbers."""
    ordered = _shuffle(parts, row_number_partitioner(num_rows, num_partitions), num_partitions)
    return ordered.map(lambda part: part.frame)


def hash_partitioner(names: list[Hashable], num_partitions: int) -> Partitioner:
    return lambda part: keys.hash_partitions(part.frame[names], num_partitions)


def row_number_partitioner(num_rows: int, num_partitions: int) -> Partitioner:
    return lambda part: part.row_numbers * num_partitions // num_rows


def key_by_partition(parts: RDD, partitioner: Partitioner) -> RDD:
    """Splits each `NumberedFrame` into pairs of a partition's index and the rows that go there.

    Spark's default partitioner sends the integer key k to partition k, so `groupByKey` and
    `cogroup` can deliver the pairs.
    """

    def split(part: NumberedFrame) -> Iterator[tuple[int, NumberedFrame]]:
        if len(part.frame):
            targets = partitioner(part)
            order = np.argsort(targets, kind="stable")
            distinct, starts = np.unique(targets[order], return_index=True)
            for target, positions in zip(distinct, np.split(order, starts[1:]), strict=True):
                yield int(target), part.take(positions)

    return parts.flatMap(split)


def concat(parts: Iterable[NumberedFrame]) -> NumberedFrame:
    """Concatenates slices that arrive in any order, and sorts the rows by their numbers."""
    frames, row_numbers = zip(*parts, strict=True)
    whole = NumberedFrame(pd.concat(frames), np.concatenate(row_numbers))
    return whole.take(np.argsort(whole.row_numbers, kind="stable"))


def _shuffle(parts: RDD, partitioner: Partitioner, num_partitions: int) -> RDD:
    return key_by_partition(parts, partitioner).groupByKey(num_partitions).values().map(concat)

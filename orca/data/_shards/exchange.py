"""Moves rows between executors in slices of frames, and keeps their numbers to restore order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from pyspark import RDD


class Piece(NamedTuple):
    frame: pd.DataFrame
    numbers: np.ndarray  # of each row, among all the shards' rows

    def take(self, places: np.ndarray) -> Piece:
        return Piece(self.frame.take(places), self.numbers[places])


def deliver(parcels: RDD, parts: int) -> RDD:
    """From (partition, parcel) to one list of parcels in each partition that was sent any."""

    def gathered(own: Iterable[tuple[int, Any]]) -> Iterator[list[Any]]:
        if found := [parcel for _, parcel in own]:
            yield found

    return parcels.partitionBy(parts, int).mapPartitions(gathered)


def addressed(pieces: RDD, targets: Callable[[Piece], np.ndarray]) -> RDD:
    """Cuts each piece into (partition, piece), by the partition that each of its rows is for."""

    def cut(piece: Piece) -> Iterator[tuple[int, Piece]]:
        if len(piece.frame):
            wanted = targets(piece)
            places = np.argsort(wanted, kind="stable")
            distinct, starts = np.unique(wanted[places], return_index=True)
            for target, own in zip(distinct, np.split(places, starts[1:]), strict=True):
                yield int(target), piece.take(own)

    return pieces.flatMap(cut)


def spread(pieces: RDD, targets: Callable[[Piece], np.ndarray], parts: int) -> RDD:
    """At most one piece in each partition, with its rows in their old order."""
    return deliver(addressed(pieces, targets), parts).map(joined)


def in_order(pieces: RDD, total: int, parts: int) -> RDD:
    """Frames whose rows follow their numbers, which are below `total`."""
    ordered = spread(pieces, lambda piece: piece.numbers * parts // total, parts)
    return ordered.map(lambda piece: piece.frame)


def joined(pieces: list[Piece]) -> Piece:
    frames, numbers = zip(*pieces, strict=True)
    whole = Piece(pd.concat(frames), np.concatenate(numbers))
    return whole.take(np.argsort(whole.numbers, kind="stable"))

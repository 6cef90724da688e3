"""Operations that move whole rows of pandas shards: by key, into order, or at random."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from learn.errors import ArgumentError, DataError
from orca.data._shards import exchange, keys
from orca.data._shards.exchange import Piece
from orca.data._shards.frames import Frames
from orca.data._shards.stage import Stage, collect

if TYPE_CHECKING:
    from pyspark import RDD

_SAMPLES_PER_PARTITION = 100


def by_key(pieces: RDD, names: list[Hashable], parts: int) -> RDD:
    return exchange.spread(pieces, lambda piece: keys.hashed(piece.frame[names], parts), parts)


def partition_by(frames: Frames, cols: Any, parts: int | None) -> Stage:
    pieces = by_key(frames.pieces(), frames.names(cols, "cols"), parts or frames.parts)
    # A shard in every partition, so that two sides which are partitioned alike pair up.
    (blank,) = frames.stage.then(frames.each(lambda f: f.iloc[:0])).take(1) or [frames.empty]
    filled = pieces.mapPartitions(lambda own: [piece.frame for piece in own] or [blank.copy()])
    return frames.stage.then(filled, is_keyed=True).cache()


def deduplicate(frames: Frames) -> Stage:
    def firsts(piece: Piece) -> Piece:
        return piece.take(np.flatnonzero(~keys.comparable(piece.frame).duplicated()))

    # First within each shard, so that a row repeated very often does not flood one executor.
    kept = by_key(frames.pieces().map(firsts), list(frames.dtypes), frames.parts).map(firsts)
    return frames.result(exchange.in_order(kept, frames.total, frames.parts), frames.empty)


def sort(frames: Frames, col_names: Any, ascending: Any) -> Stage:
    names = frames.names(list(frames.dtypes) if col_names is None else col_names, "col_names")
    rising = list(ascending) if isinstance(ascending, list | tuple) else [ascending] * len(names)
    if len(rising) != len(names) or any(flag not in (True, False) for flag in rising):
        raise ArgumentError(
            f"ascending must be True, False or one of them for each of {names}, not {ascending!r}."
        )
    ordered = _sorted(frames, lambda piece: piece.frame[names], list(map(bool, rising)))
    return frames.result(ordered, frames.empty)


def sample(
    frames: Frames, frac: Any, replace: bool, weights: Any, random_state: Any, axis: Any
) -> Stage:
    if not isinstance(frac, numbers.Real) or not 0 <= float(frac) <= (1e18 if replace else 1):
        raise ArgumentError(f"frac must be from 0 to 1, or more with replace=True, not {frac!r}.")
    try:
        random = np.random.default_rng(random_state)
        if axis not in (0, "index", None):
            chosen = frames.empty.sample(None, frac, replace, weights, random, axis).columns
            return frames.map(lambda frame: frame[chosen])
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"sample: {error}. Check random_state, weights and axis.") from None
    if weights is not None and not (isinstance(weights, Hashable) and weights in frames.dtypes):
        raise ArgumentError(f"weights must be the name of one of {list(frames.dtypes)}.")

    wanted, seed = round(float(frac) * frames.total), int(random.integers(2**63))
    weigh = partial(_weights, weights)
    found = collect(
        frames.pieces().map(lambda p: (p.numbers[0], (w := weigh(p)).sum(), np.count_nonzero(w)))
    )
    if (usable := sum(count for *_, count in found)) < (min(wanted, 1) if replace else wanted):
        raise DataError(
            f"Only {usable} rows weigh more than 0, and {wanted} are wanted. Lower frac."
        )
    if not wanted:
        return Stage(frames.stage.rdd.context.parallelize([frames.empty], 1))
    if replace:
        starts, sums, _ = zip(*found, strict=True)
        counts = dict(
            zip(starts, random.multinomial(wanted, np.divide(sums, sum(sums))), strict=True)
        )

        def drawn(piece: Piece) -> pd.DataFrame:
            if not (count := counts[piece.numbers[0]]):
                return piece.frame.iloc[:0]
            own = np.random.default_rng([seed, piece.numbers[0]])
            return piece.frame.sample(count, None, True, weigh(piece), own)

        return frames.result(frames.pieces().map(drawn), frames.empty)

    def arrivals(piece: Piece) -> pd.DataFrame:
        """The first to arrive, each at the rate of its weight, are a draw without replacement."""
        times = np.random.default_rng([seed, piece.numbers[0]]).exponential(size=len(piece.frame))
        with np.errstate(divide="ignore"):
            return pd.DataFrame({0: times / weigh(piece)})

    raced = Frames(frames.stage.then(_sorted(frames, arrivals, [True])).cache(), frames.method)
    return raced.result(raced.pieces().map(lambda p: p.frame[p.numbers < wanted]), frames.empty)


def _weights(name: Hashable, piece: Piece) -> np.ndarray:
    if name is None:
        return np.ones(len(piece.frame))
    column = piece.frame[name]
    if column.dtype.kind in "iufb":
        weights = column.to_numpy(np.float64, na_value=0)
        if np.isfinite(weights).all() and (weights >= 0).all():
            return np.abs(weights)  # -0.0 would arrive first of all
    raise DataError(f"The weights in {name!r} must be finite numbers, none below 0. Correct them.")


def _sorted(frames: Frames, keys_of: Callable[[Piece], pd.DataFrame], ascending: list[bool]) -> RDD:
    """Cuts the keys into ranges, from a sample of them, and sorts each range in a partition."""
    parts, ascending = frames.parts, [*ascending, True]
    step = max(1, frames.total // (parts * _SAMPLES_PER_PARTITION))

    def with_numbers(piece: Piece) -> pd.DataFrame:
        """The row's number breaks ties, which keeps the sort stable and the ranges even."""
        own = keys_of(piece).reset_index(drop=True)
        own = own.set_axis(range(own.shape[1]), axis=1)
        return pd.concat([own, pd.Series(piece.numbers, name=own.shape[1])], axis=1)

    samples = collect(frames.pieces().map(lambda piece: with_numbers(piece).iloc[::step]))
    if not samples:
        return frames.each(lambda frame: frame)
    seen = pd.concat(samples, ignore_index=True)
    bounds = seen.take(keys.order(seen, ascending)[np.arange(1, parts) * len(seen) // parts])

    def cut(piece: Piece) -> Iterator[tuple[int, Any]]:
        own = with_numbers(piece)
        for target, places in own.groupby(keys.ranged(own, bounds, ascending)).indices.items():
            yield int(target), (piece.frame.take(places), own.take(places))

    def ordered(parcels: list[Any]) -> pd.DataFrame:
        frame, own = (pd.concat(same) for same in zip(*parcels, strict=True))
        return frame.take(keys.order(own, ascending))

    return exchange.deliver(frames.pieces().flatMap(cut), parts).map(ordered)

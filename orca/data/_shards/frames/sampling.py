"""Draws an exact number of rows from pandas shards, with or without replacement."""

import numbers
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from learn.errors import ArgumentError, DataError
from orca.data._shards.frames import sorting
from orca.data._shards.frames.sharded_frame import ShardedFrame
from orca.data._shards.frames.shuffle import NumberedFrame
from orca.data._shards.shard_rdd import ShardRDD, collect


def sample(
    frames: ShardedFrame, frac: Any, replace: bool, weights: Any, random_state: Any, axis: Any
) -> ShardRDD:
    if not isinstance(frac, numbers.Real) or not 0 <= float(frac) <= (1e18 if replace else 1):
        raise ArgumentError(f"frac must be from 0 to 1, or more with replace=True, not {frac!r}.")
    try:
        random = np.random.default_rng(random_state)
        if axis not in (0, "index", None):
            columns = frames.empty.sample(None, frac, replace, weights, random, axis).columns
            return frames.map(lambda frame: frame[columns])
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"The sample cannot be drawn: {error}. Check random_state, weights and axis."
        ) from None
    if weights is not None and not (isinstance(weights, Hashable) and weights in frames.dtypes):
        raise ArgumentError(f"weights must be the name of one of {list(frames.dtypes)}.")

    def weight_stats(part: NumberedFrame) -> tuple[int, float, int]:
        row_weights = _row_weights(part, weights)
        return part.row_numbers[0], row_weights.sum(), int(np.count_nonzero(row_weights))

    size, seed = round(float(frac) * frames.num_rows), int(random.integers(2**63))
    stats = collect(frames.numbered().map(weight_stats))
    if (usable := sum(nonzero for *_, nonzero in stats)) < (min(size, 1) if replace else size):
        raise DataError(
            f"Only {usable} rows have a weight above 0, and the sample needs {size}. Lower frac."
        )
    if not size:
        return frames.shards.derive(frames.shards.rdd.context.parallelize([frames.empty], 1))
    if not replace:
        return _without_replacement(frames, size, weights, seed)
    offsets, totals, _ = zip(*stats, strict=True)
    sizes = random.multinomial(size, np.divide(totals, sum(totals)))
    return _with_replacement(frames, dict(zip(offsets, sizes, strict=True)), weights, seed)


def _with_replacement(
    frames: ShardedFrame, sizes: dict[int, int], weights: Hashable, seed: int
) -> ShardRDD:
    """Draws from each shard the number of rows that `sizes` has under its first row's number."""

    def draw(part: NumberedFrame) -> pd.DataFrame:
        if not (size := sizes[part.row_numbers[0]]):
            return part.frame.iloc[:0]
        return part.frame.sample(size, None, True, _row_weights(part, weights), _rng(seed, part))

    return frames.materialize(frames.numbered().map(draw), frames.empty)


def _without_replacement(frames: ShardedFrame, size: int, weights: Hashable, seed: int) -> ShardRDD:
    """Keeps the rows with the smallest random keys (the method of Efraimidis and Spirakis)."""

    def random_keys(part: NumberedFrame) -> pd.DataFrame:
        draws = _rng(seed, part).exponential(size=len(part.frame))
        with np.errstate(divide="ignore"):  # A row of weight 0 sorts last.
            return pd.DataFrame({0: draws / _row_weights(part, weights)})

    shards = frames.shards.derive(sorting.sort_by(frames, random_keys, [True])).cache()
    shuffled = ShardedFrame(shards, frames.method)
    first_rows = shuffled.numbered().map(lambda part: part.frame[part.row_numbers < size])
    return shuffled.materialize(first_rows, frames.empty)


def _rng(seed: int, part: NumberedFrame) -> np.random.Generator:
    return np.random.default_rng([seed, part.row_numbers[0]])


def _row_weights(part: NumberedFrame, name: Hashable) -> np.ndarray:
    if name is None:
        return np.ones(len(part.frame))
    column = part.frame[name]
    if column.dtype.kind in "iufb":
        weights = column.to_numpy(np.float64, na_value=0)
        if np.isfinite(weights).all() and (weights >= 0).all():
            return np.abs(weights)  # A weight of -0.0 would give the smallest key of all.
    raise DataError(f"The weights in {name!r} must be finite numbers, none below 0. Correct them.")

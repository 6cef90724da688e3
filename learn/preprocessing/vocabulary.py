"""Counts a column's values, chooses its vocabulary, and looks values up in that.

A vocabulary is a sorted Arrow array. It needs no index, so even one of millions of values is ready
as soon as it has been read.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from learn.data import arrow_types as types
from learn.preprocessing.kinds import WIDE_INTEGER

# Up to this many values are searched for one by one, which is quicker than calls to Arrow.
_FEW_VALUES = 16
# A vocabulary is hashed for a call if it has at most this many entries for each value looked up.
_HASHED_PER_VALUE = 8


@dataclass(frozen=True)
class Counts:
    """The distinct values of a column apart from null, and how often each occurs."""

    values: pa.Array
    counts: pa.Array

    @staticmethod
    def of(values: pa.Array) -> Counts:
        return Counts(*pc.value_counts(values.drop_null()).flatten())

    @staticmethod
    def merge(parts: Sequence[Counts]) -> Counts:
        parts = [part for part in parts if len(part.values)] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        # Arrow's group_by takes several times as long as this for text.
        encoded = pa.concat_arrays([part.values for part in parts]).dictionary_encode()
        counts = np.concatenate([types.to_numpy(part.counts) for part in parts])
        sums = np.bincount(types.to_numpy(encoded.indices), counts)
        return Counts(encoded.dictionary, pa.array(sums.astype(np.int64)))

    def vocabulary(self, min_count: int = 1, max_size: int | None = None) -> pa.Array:
        """Returns the most frequent values, sorted. Of equally frequent ones, the first stay."""
        kept = pa.table({"value": self.values, "n": self.counts})
        if min_count > 1:
            kept = kept.filter(pc.greater_equal(self.counts, min_count))
        if max_size is not None and len(kept) > max_size:
            kept = kept.sort_by([("n", "descending"), ("value", "ascending")])[:max_size]
        values = types.contiguous(kept["value"])
        if values.type == WIDE_INTEGER:
            with suppress(pa.ArrowInvalid):
                values = values.cast(pa.int64())
        return values.sort()


def look_up(vocabulary: pa.Array, values: pa.Array) -> np.ndarray:
    """Returns each value's position in the vocabulary from 1, or 0 if it is null or absent."""
    if not len(vocabulary) or values.null_count == len(values):
        return np.zeros(len(values), np.int64)
    if len(values) <= _FEW_VALUES:
        return np.array([_search_one(vocabulary, value) for value in values.to_pylist()], np.int64)
    values = _with_type(values, vocabulary.type)
    if len(vocabulary) <= _HASHED_PER_VALUE * len(values):
        positions = pc.index_in(values, value_set=vocabulary)
        return types.to_numpy(positions.fill_null(-1)).astype(np.int64) + 1
    return _search_all(vocabulary, values)


def _search_one(vocabulary: pa.Array, value: object) -> int:
    if value is None:
        return 0
    # Python orders text by code point, and that is also the order of its UTF-8 bytes in Arrow.
    position = bisect.bisect_right(vocabulary, value, key=lambda entry: entry.as_py())  # type: ignore[call-overload]
    return int(position) if position and vocabulary[position - 1].as_py() == value else 0


def _search_all(vocabulary: pa.Array, values: pa.Array) -> np.ndarray:
    """Runs a binary search for all the values at once."""
    first, size = np.zeros(len(values), np.int64), len(vocabulary)
    while half := size // 2:
        is_later = pc.less_equal(vocabulary.take(first + half), values).fill_null(False)
        first += half * types.to_numpy(is_later)
        size -= half
    is_found = pc.equal(vocabulary.take(first), values).fill_null(False)
    return (first + 1) * types.to_numpy(is_found)


def _with_type(values: pa.Array, target: pa.DataType) -> pa.Array:
    """Casts between the two types of whole numbers. Those that do not fit become null."""
    if values.type == WIDE_INTEGER and target == pa.int64():
        limits = np.iinfo(np.int64)
        low, high = (pa.scalar(limit, WIDE_INTEGER) for limit in (limits.min, limits.max))
        fits = pc.and_(pc.greater_equal(values, low), pc.less_equal(values, high))
        values = pc.if_else(fits, values, None)
    return values.cast(target)

"""Counts, slices and concatenates the rows of shards.

A shard of rows is an array or a frame, or tuples, lists and dicts of them at any depth.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from learn.errors import ArgumentError, DataError

_PANDAS_TYPES = (pd.DataFrame, pd.Series)
_ARRAY_TYPES = (np.ndarray, *_PANDAS_TYPES)


def count(shard: Any) -> int | None:
    """Returns the number of rows, or None unless the shard is made of arrays of one length."""
    lengths = _array_lengths(shard)
    return lengths[0] if lengths and len(set(lengths)) == 1 else None


def is_ragged(shard: Any) -> bool:
    """Returns whether the shard is made of arrays whose lengths differ."""
    return len(set(_array_lengths(shard) or ())) > 1


def is_plain_list(shard: Any) -> bool:
    """Returns whether the shard is a list of items, and not the parts of an example or a table."""
    if not isinstance(shard, list) or _array_lengths(shard):
        return False
    return not any(isinstance(item, _ARRAY_TYPES) for item in shard)


def take(shard: Any, start: int, stop: int) -> Any:
    """Returns a copy of a range of rows, so that a later step may write to it."""

    def slice_array(arrays: Sequence[Any]) -> Any:
        (array,) = arrays
        return (array.iloc if isinstance(array, _PANDAS_TYPES) else array)[start:stop].copy()

    return _map_structure(slice_array, [shard])


def concat(shards: Sequence[Any]) -> Any:
    return _map_structure(_concat_arrays, shards)


def stack(examples: Sequence[Any]) -> Any:
    """Returns float32 arrays that have one row for each example."""
    return _map_structure(_stack_arrays, examples, is_nested=_holds_arrays)


def even_bounds(total: int, parts: int) -> list[int]:
    """Returns where each of `parts` even ranges starts, and where the last one ends.

    The first ranges take the remainder.
    """
    size, remainder = divmod(total, parts)
    return [part * size + min(part, remainder) for part in range(parts + 1)]


def require_rows(data: Any) -> int:
    """Returns the number of rows of the argument to `XShards.partition`, or says what is wrong."""
    if not (lengths := _array_lengths(data)):
        raise ArgumentError(
            "XShards.partition takes a NumPy array or a pandas DataFrame, or tuples, lists and "
            f"dicts of them, and this {type(data).__name__} is or holds something else. Convert "
            "it with numpy.asarray."
        )
    if len(set(lengths)) > 1:
        raise DataError(
            f"The arrays must have the same number of rows, but their lengths are {lengths}. Give "
            "each array one entry for each row, on its first axis."
        )
    return lengths[0]


def split(data: Any, parts: int) -> list[Any]:
    """Slices the data into `parts` even shards."""
    if (total := require_rows(data)) < parts:
        raise ArgumentError(
            f"The data has {total} rows, fewer than its {parts} shards. Give a smaller num_shards."
        )
    return [take(data, start, stop) for start, stop in pairwise(even_bounds(total, parts))]


def _array_lengths(shard: Any) -> list[int] | None:
    """Returns the length of each array in the shard, or None if it holds anything else."""
    if isinstance(shard, _ARRAY_TYPES):
        return [len(shard)] if shard.ndim else None
    if not _is_container(shard):
        return None
    lengths = []
    for member in shard.values() if isinstance(shard, dict) else shard:
        if (member_lengths := _array_lengths(member)) is None:
            return None
        lengths += member_lengths
    return lengths


def _is_container(item: Any) -> bool:
    return isinstance(item, dict | list | tuple)


def _holds_arrays(item: Any) -> bool:
    """Tells several inputs, such as a list of arrays, from one value, such as a list of numbers."""
    if isinstance(item, list | tuple):
        return any(np.ndim(member) for member in item if not isinstance(member, list | tuple))
    return isinstance(item, dict)


def _map_structure(
    combine: Callable[[Sequence[Any]], Any],
    items: Sequence[Any],
    is_nested: Callable[[Any], bool] = _is_container,
) -> Any:
    """Combines the arrays that are at the same position in each item, and keeps the nesting."""
    first = items[0]
    if len({_keys_or_length(item) if is_nested(item) else None for item in items}) > 1:
        raise DataError(
            "The shards differ in their keys or in their number of arrays. Make them alike with "
            "transform_shard."
        )
    if not is_nested(first):
        return combine(items)
    if isinstance(first, dict):
        return {
            key: _map_structure(combine, [item[key] for item in items], is_nested) for key in first
        }
    members = [_map_structure(combine, group, is_nested) for group in zip(*items, strict=True)]
    if hasattr(first, "_fields"):  # a named tuple
        return type(first)(*members)
    return tuple(members) if isinstance(first, tuple) else members


def _keys_or_length(item: Any) -> Any:
    return frozenset(item) if isinstance(item, dict) else len(item)


def _concat_arrays(arrays: Sequence[Any]) -> Any:
    try:
        return (pd.concat if isinstance(arrays[0], _PANDAS_TYPES) else np.concatenate)(arrays)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"The shards' arrays cannot be joined: {error}. Use transform_shard to give all their "
            "rows the same type and shape."
        ) from None


def _stack_arrays(values: Sequence[Any]) -> np.ndarray:
    try:
        if any(value is None for value in values):
            raise TypeError("one is None")
        return np.stack([np.asarray(value, dtype=np.float32) for value in values])
    except (TypeError, ValueError) as error:
        raise DataError(
            f"The features or the labels cannot be stacked: {error}. Make them numbers of one "
            "shape with transform_shard, for example by resizing the images."
        ) from None

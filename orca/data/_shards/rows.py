"""The rows of one shard: an array or a frame, or tuples, lists and dicts of them at any depth."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from learn.errors import ArgumentError, DataError

_PANDAS = (pd.DataFrame, pd.Series)


def count(shard: Any) -> int | None:
    """None unless the shard is made of arrays that have one length."""
    lengths = _lengths(shard)
    return lengths[0] if lengths and len(set(lengths)) == 1 else None


def is_ragged(shard: Any) -> bool:
    return len(set(_lengths(shard) or ())) > 1


def is_plain_list(shard: Any) -> bool:
    """Whether the shard is a list of items, and not the parts of one example or of a table."""
    if not isinstance(shard, list) or _lengths(shard):
        return False
    return not any(isinstance(item, (np.ndarray, *_PANDAS)) for item in shard)


def take(shard: Any, start: int, stop: int) -> Any:
    """A copy, so that a later step may write to it."""
    return _across(
        [shard],
        lambda same: (a.iloc if isinstance(a := same[0], _PANDAS) else a)[start:stop].copy(),
    )


def concat(shards: Sequence[Any]) -> Any:
    return _across(shards, _joined)


def stack(records: Sequence[Any]) -> Any:
    """One row from each record, as float32."""
    return _across(records, _stacked, has_parts=_holds_arrays)


def even_bounds(total: int, parts: int) -> list[int]:
    """Where each part starts, and the last ends. The first ones take the remainder."""
    size, longer = divmod(total, parts)
    return [part * size + min(part, longer) for part in range(parts + 1)]


def checked_length(data: Any) -> int:
    if not (lengths := _lengths(data)):
        raise ArgumentError(
            "XShards.partition takes a NumPy array or a pandas DataFrame, or tuples, lists and "
            f"dicts of them, and this {type(data).__name__} is or holds something else. Convert "
            "it with numpy.asarray."
        )
    if len(set(lengths)) > 1:
        raise DataError(f"The arrays must have the same number of rows, and have {lengths}.")
    return lengths[0]


def split(data: Any, parts: int) -> list[Any]:
    if (total := checked_length(data)) < parts:
        raise ArgumentError(
            f"The data has {total} rows, fewer than its {parts} shards. Give a smaller num_shards."
        )
    return [take(data, *span) for span in pairwise(even_bounds(total, parts))]


def _lengths(shard: Any) -> list[int] | None:
    if isinstance(shard, (np.ndarray, *_PANDAS)):
        return [len(shard)] if shard.ndim else None
    if not isinstance(shard, dict | list | tuple):
        return None
    lengths = []
    for part in shard.values() if isinstance(shard, dict) else shard:
        if (own := _lengths(part)) is None:
            return None
        lengths += own
    return lengths


def _is_container(item: Any) -> bool:
    return isinstance(item, dict | list | tuple)


def _holds_arrays(item: Any) -> bool:
    """A list of numbers is one value, and a list of arrays is several inputs."""
    if isinstance(item, list | tuple):
        return any(np.ndim(part) for part in item if not isinstance(part, list | tuple))
    return isinstance(item, dict)


def _across(
    items: Sequence[Any],
    combine: Callable[[Sequence[Any]], Any],
    has_parts: Callable[[Any], bool] = _is_container,
) -> Any:
    """Combines the arrays that are at the same place in each item."""
    first = items[0]
    if len({_places(item) if has_parts(item) else None for item in items}) > 1:
        raise DataError(
            "The shards differ in their keys or in their number of arrays. Make them alike with "
            "transform_shard."
        )
    if not has_parts(first):
        return combine(items)
    if isinstance(first, dict):
        return {key: _across([item[key] for item in items], combine, has_parts) for key in first}
    parts = [_across(same, combine, has_parts) for same in zip(*items, strict=True)]
    if hasattr(first, "_fields"):
        return type(first)(*parts)
    return tuple(parts) if isinstance(first, tuple) else parts


def _places(item: Any) -> Any:
    return frozenset(item) if isinstance(item, dict) else len(item)


def _joined(arrays: Sequence[Any]) -> Any:
    try:
        return (pd.concat if isinstance(arrays[0], _PANDAS) else np.concatenate)(arrays)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"The shards' arrays cannot be joined: {error}. Give them one type and one shape of "
            "row with transform_shard."
        ) from None


def _stacked(values: Sequence[Any]) -> np.ndarray:
    try:
        if any(value is None for value in values):
            raise TypeError("one is None")
        return np.stack([np.asarray(value, dtype=np.float32) for value in values])
    except (TypeError, ValueError) as error:
        raise DataError(
            f"The features or the labels cannot be stacked: {error}. Make them numbers of one "
            "shape with transform_shard, for example by resizing the images."
        ) from None

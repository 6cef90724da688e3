"""XShards read as `tf.data` reads tensors: an element for each row, and functions over them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from learn.errors import ArgumentError, DataError
from orca.data._convert.selection import ColumnArguments
from orca.data.shard import SparkXShards

__all__ = ["Dataset"]

_BATCH_ROWS = 1024


@dataclass(frozen=True)
class Dataset:
    """Its elements are `(x, y)`, `(x, y, weight)` or `{"x": x, "y": y}`, or `x` to predict.

    A dict without the key "x" goes to the model whole, unless the call names columns in it.
    The functions run in Spark's executors, once for each call of the estimator.
    """

    _shards: SparkXShards
    _functions: tuple[Callable[..., Any], ...] = ()

    @staticmethod
    def from_tensor_slices(xshards: SparkXShards) -> Dataset:
        """From shards of arrays, or of tuples or dicts of them. A frame is a dict of columns."""
        if not isinstance(xshards, SparkXShards):
            raise ArgumentError(
                f"from_tensor_slices takes XShards, not a {type(xshards).__name__}. Make them "
                "with XShards.partition."
            )
        return Dataset(xshards)

    def map(self, map_func: Callable[..., Any]) -> Dataset:
        """A new Dataset, with `map_func` applied to each element as `tf.data` does."""
        if not callable(map_func):
            raise ArgumentError(f"map takes a function of an element, not {map_func!r}.")
        return replace(self, _functions=(*self._functions, map_func))


def _elements(
    functions: tuple[Callable[..., Any], ...], columns: ColumnArguments, labelled: bool, shard: Any
) -> Any:
    """One shard's elements, stacked."""
    import tensorflow as tf  # only in the executors

    if isinstance(shard, pd.DataFrame):
        shard = {str(name): np.array(column.tolist()) for name, column in shard.items()}
    dataset = tf.data.Dataset.from_tensor_slices(_with_tuples(shard))
    for function in functions:
        dataset = dataset.map(function)
    try:
        batches = list(dataset.batch(_BATCH_ROWS).as_numpy_iterator())
        stacked = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches)
    except (tf.errors.InvalidArgumentError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise DataError(f"The Dataset's elements cannot be made into batches: {cause}") from None
    if isinstance(stacked, Mapping):
        names_columns = columns.names_arrays_in(stacked) or columns.label_cols or columns.weight_col
        return stacked if "x" in stacked or names_columns else {"x": stacked}
    if labelled:
        return stacked
    return {"x": stacked[0] if isinstance(stacked, tuple) else stacked}  # as Keras unpacks it


def _with_tuples(nest: Any) -> Any:
    """tf.data would stack a list of arrays into one."""
    if isinstance(nest, Mapping):
        return {key: _with_tuples(member) for key, member in nest.items()}
    return tuple(map(_with_tuples, nest)) if isinstance(nest, list | tuple) else nest

"""Offers a small part of the `tf.data` interface on XShards, with one element for each row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from learn.errors import ArgumentError
from orca.data.shard import SparkXShards

__all__ = ["Dataset"]


@dataclass(frozen=True)
class Dataset:
    """XShards together with the `tf.data` functions to apply to their rows.

    Its elements must be `(x, y)`, `(x, y, weight)` or `{"x": x, "y": y}`, or just `x` to predict.
    A dict without the key "x" goes to the model whole, unless the call names columns in it.
    The functions run in Spark's executors, once for each call of the estimator.
    """

    shards: SparkXShards
    functions: tuple[Callable[..., Any], ...] = ()

    @staticmethod
    def from_tensor_slices(xshards: SparkXShards) -> Dataset:
        """Makes a Dataset that has one element for each row.

        Args:
            xshards: Shards that are arrays, or tuples or dicts of arrays. A pandas DataFrame counts
                as a dict of its columns.
        """
        if not isinstance(xshards, SparkXShards):
            raise ArgumentError(
                f"from_tensor_slices takes XShards, not a {type(xshards).__name__}. Make them "
                "with XShards.partition."
            )
        return Dataset(xshards)

    def map(self, map_func: Callable[..., Any]) -> Dataset:
        """Returns a new Dataset that applies `map_func` to each element, as `tf.data` does."""
        if not callable(map_func):
            raise ArgumentError(f"map takes a function of an element, not {map_func!r}.")
        return replace(self, functions=(*self.functions, map_func))

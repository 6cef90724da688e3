"""XShards hold data in pieces, called shards, which Python functions transform on Spark."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from learn.errors import ArgumentError, DataError
from orca.common import OrcaContext
from orca.data._shards import features, partitioning, rows, saving
from orca.data._shards.frames import grouping, merging, sampling, sorting, summaries
from orca.data._shards.frames.sharded_frame import ShardedFrame
from orca.data._shards.shard_rdd import ShardKind, ShardRDD
from orca.learn import _arguments as arguments
from ray_context.tracebacks import short_tracebacks

if TYPE_CHECKING:
    from pyspark import RDD
    from pyspark.sql import DataFrame

__all__ = ["SharedValue", "SparkXShards", "XShards"]


@short_tracebacks
class XShards:
    """A distributed collection of shards. A shard is any Python object that can be pickled."""

    @staticmethod
    def partition(data: Any, num_shards: int | None = None) -> SparkXShards:
        """Splits data on the driver into even shards, along its first axis.

        Args:
            data: A NumPy array or a pandas DataFrame, or tuples, lists and dicts of them.
            num_shards: The number of shards, which must not exceed that of the rows. By default,
                there is one for each core.
        """
        rows.require_rows(data)
        if num_shards is not None:
            num_shards = _check_count("num_shards", num_shards)
        sc = OrcaContext.get_spark_context()
        shards = rows.split(data, num_shards or sc.defaultParallelism)
        return SparkXShards(ShardRDD(sc.parallelize(shards, len(shards)), origin=ShardKind.ROWS))

    @staticmethod
    def load_pickle(
        path: Any, minPartitions: int | None = None, *, trusted: bool = False
    ) -> SparkXShards:
        """Loads the shards that `save_pickle` wrote, in their order.

        Args:
            path: The folder that `save_pickle` made.
            minPartitions: The smallest number of partitions that Spark should make.
            trusted: Allows objects other than arrays, frames, images and plain values. Loading
                those runs code from the files.
        """
        if minPartitions is not None:
            minPartitions = _check_count("minPartitions", minPartitions)
        sc, trusted = OrcaContext.get_spark_context(), arguments.trust(trusted)
        return SparkXShards(saving.load(sc, path, minPartitions, trusted=trusted))


@short_tracebacks
class SparkXShards(XShards):
    """XShards whose shards are the elements of an RDD.

    By default they are computed at once, and cached for as long as this object is in use. The
    methods for pandas shards give what pandas would give on the concatenated frame, wherever the
    shards begin and end.

    Args:
        rdd: An RDD that has one element for each shard.
        transient: If True, the shards are not cached, and are computed again for each use.
        class_name: Has no effect. It is accepted because BigDL Orca's programs pass it.
    """

    def __init__(
        self, rdd: RDD | ShardRDD, transient: bool = False, class_name: Any = None
    ) -> None:
        if isinstance(rdd, ShardRDD):
            self._shards = rdd
        else:
            shards = ShardRDD.of(rdd)
            self._shards = shards.copy(is_lazy=False) if shards.is_lazy else shards
        if not (transient or self._shards.is_lazy):
            self.cache()
            if OrcaContext._eager_mode:
                self.compute()

    @classmethod
    def lazy(cls, rdd: RDD, class_name: Any = None) -> Self:
        """Wraps an RDD without caching or computing it. XShards made from these are lazy too.

        Args:
            rdd: An RDD that has one element for each shard.
            class_name: Has no effect.
        """
        return cls(ShardRDD.of(rdd).copy(is_lazy=True))

    @property
    def rdd(self) -> RDD:
        """The underlying RDD, whose elements are the shards."""
        return self._shards.rdd

    # Methods for shards of any type.

    def transform_shard(self, func: Callable[..., Any], *args: Any) -> Self:
        """Returns XShards of `func(shard, *args)` for each shard.

        Args:
            func: A function that runs in Spark's executors. It gets a copy of the shard, which it
                may change.
            *args: Further arguments of `func`. Wrap a large one in a `SharedValue`.
        """
        if not callable(func):
            raise ArgumentError(f"transform_shard takes a function of a shard, not {func!r}.")
        return self._wrap(self._shards.map(lambda shard: func(shard, *args)))

    def __getitem__(self, key: Any) -> Self:
        """Returns XShards of `shard[key]` for each shard."""

        def get_item(shard: Any) -> Any:
            try:
                return shard[key]
            except (LookupError, TypeError):
                keys = f"the keys {list(shard.keys())}" if hasattr(shard, "keys") else "no keys"
                raise ArgumentError(
                    f"There is no {key!r} in a {type(shard).__name__} shard, which has {keys}. "
                    "Check the name or the position."
                ) from None

        return self.transform_shard(get_item)

    def split(self) -> list[Self]:
        """Splits shards that are tuples or lists, and returns one XShards for each position.

        For any other shards, it returns `[self]`.
        """
        shards = self._shards.with_cache()
        stats = shards.stats()
        if not stats.sequence_lengths:
            return [self]
        if len(stats.sequence_lengths) > 1 or stats.types.keys() - {"tuple", "list"}:
            raise DataError(
                "split needs every shard to be a tuple or a list of one length. Make them alike "
                "with transform_shard."
            )
        (length,) = stats.sequence_lengths
        return [self._wrap(shards.map(itemgetter(position))) for position in range(length)]

    def zip(self, other: SparkXShards) -> Self:
        """Returns XShards of pairs, each with one of these shards and the matching one of `other`.

        Args:
            other: XShards with as many rows, which are then cut where these are cut, or with as
                many shards. If both sides come from `partition_by`, they are paired by partition.
        """
        if not isinstance(other, SparkXShards):
            raise ArgumentError(
                f"zip takes SparkXShards, not a {type(other).__name__}. For arrays or a pandas "
                "DataFrame, call XShards.partition first."
            )
        return self._wrap(partitioning.zip_shards(self._shards, ShardRDD.of(other.rdd)))

    def repartition(self, num_partitions: int) -> Self:
        """Redistributes the rows evenly and in their order, into one shard for each partition.

        Shards that are lists are joined and cut by their items. Other shards that do not consist of
        rows, such as single images, are moved whole.

        Args:
            num_partitions: The number of partitions to make.
        """
        num_partitions = _check_count("num_partitions", num_partitions)
        return self._wrap(partitioning.repartition(self._shards, num_partitions))

    def stack_feature_labels(self) -> Self:
        """Stacks shards that are `(feature, label)` pairs into batches for an estimator.

        Each partition gives one dict `{"x": x, "y": y}` of float32 arrays.
        """
        stack = partial(features.stack_examples, OrcaContext._shard_size)
        return self._wrap(self._shards.map_partitions(stack))

    def collect(self) -> list[Any]:
        """Brings every shard to the driver."""
        return self._shards.collect()

    def take(self, n: int) -> list[Any]:
        """Returns the first `n` shards."""
        return self._shards.take(_check_count("n", n, minimum=0))

    def first(self) -> Any:
        """Returns the first shard."""
        if not (shards := self.take(1)):
            raise DataError(
                "There are no shards, so first has none to return. Check how they were made."
            )
        return shards[0]

    def head(self, n: int = 5) -> Any:
        """Returns the first `n` rows, from as many shards as it takes."""
        return partitioning.head(self._shards, _check_count("n", n, minimum=None))

    def num_partitions(self) -> int:
        """Returns the number of the RDD's partitions. Each may hold any number of shards."""
        return self.rdd.getNumPartitions()

    def len(self) -> int:
        """Returns the number of rows in all shards. A shard that is one example counts as one."""
        return partitioning.length(self._shards)

    def save_pickle(self, path: Any, batchSize: int = 10) -> Self:
        """Writes the shards to a new folder, which `XShards.load_pickle` reads.

        Args:
            path: The folder, which must not exist yet. Spark's executors write it, so on a cluster
                it must be on a shared store.
            batchSize: The number of shards that are pickled together.
        """
        saving.save(self._shards, path, _check_count("batchSize", batchSize))
        return self

    # Methods that control when the shards are computed.

    def cache(self) -> Self:
        """Keeps the shards once they are computed, for as long as this object is in use."""
        self._shards.cache()
        return self

    def uncache(self) -> Self:
        """Frees the cached shards now. The next use computes them again."""
        self._shards.uncache()
        return self

    def is_cached(self) -> bool:
        """Returns whether Spark keeps the shards, which may not be computed yet."""
        return self.rdd.is_cached

    def compute(self) -> Self:
        """Computes the shards now, which fills the cache if there is one."""
        self._shards.stats()
        return self

    def to_lazy(self) -> Self:
        """Returns the same shards as XShards whose transformations run only when needed."""
        return self._wrap(self._shards.copy(is_lazy=True))

    # Methods for shards that are pandas frames.

    def get_schema(self) -> dict[str, Any]:
        """Returns a dict with the "columns" and the "dtypes" of the concatenated frame."""
        empty = self._frames("get_schema").empty
        return {"columns": empty.columns, "dtypes": empty.dtypes}

    def select(self, cols: Any) -> Self:
        """Keeps only some columns.

        Args:
            cols: A name or a list of names. The shards stay DataFrames in either case.
        """
        frames = self._frames("select")
        names = frames.column_names(cols, "cols")
        return self._wrap(frames.map(lambda frame: frame[names]))

    def partition_by(self, cols: Any, num_partitions: int | None = None) -> Self:
        """Moves all the rows that have the same key into one shard, in their order.

        Args:
            cols: The name of the key column, or a list of names.
            num_partitions: The number of shards to make, some of which may be empty. By default,
                the number of partitions stays as it is.
        """
        if num_partitions is not None:
            num_partitions = _check_count("num_partitions", num_partitions)
        return self._wrap(grouping.partition_by(self._frames("partition_by"), cols, num_partitions))

    def merge(self, right: Self, how: str = "inner", on: Any = None) -> Self:
        """Joins two XShards as `pandas.merge` does, so null keys match each other.

        Args:
            right: The other XShards.
            how: "inner", "left", "right", "outer" or "cross".
            on: The name of the key column, or a list of names. The default is all the columns that
                both sides have.
        """
        if not isinstance(right, SparkXShards):
            raise ArgumentError(
                f"merge takes SparkXShards, not a {type(right).__name__}. For a pandas DataFrame, "
                "call XShards.partition first."
            )
        sides = self._frames("merge"), ShardedFrame(ShardRDD.of(right.rdd), "merge")
        return self._wrap(merging.merge(*sides, how, on))

    def deduplicates(self) -> Self:
        """Keeps the first of each set of equal rows."""
        return self._wrap(grouping.deduplicate(self._frames("deduplicates")))

    def sort_values(self, col_names: Any = None, ascending: Any = True) -> Self:
        """Sorts the rows across all shards. The sort is stable, and nulls come last.

        Args:
            col_names: The column to sort by, or a list of them. The default is all columns.
            ascending: True, False, or a list with one of them for each column.
        """
        return self._wrap(sorting.sort_values(self._frames("sort_values"), col_names, ascending))

    def group_by(self, columns: Any = (), agg: Any = "count", join: bool = False) -> Self:
        """Groups the rows by key, and aggregates each group.

        The results have names such as `count`, `sum(pay)` and `avg(pay)`.

        Args:
            columns: The name of the key column, or a list of names. By default, all rows form one
                group.
            agg: The name of a function, a list of such names, or a dict of either by column. The
                functions are `count`, `sum`, `min`, `max`, `avg`, `median`, `stddev`, `variance`,
                `prod`, `first`, `last`, `count_distinct`, `collect_list` and `collect_set`.
            join: If True, every row is kept, and gets the results of its group as new columns.
                Otherwise there is one row for each group.
        """
        return self._wrap(grouping.group_by(self._frames("group_by"), columns, agg, join))

    def drop_missing_value(self) -> Self:
        """Drops each column that has a null in any shard."""
        frames = self._frames("drop_missing_value")
        has_no_nulls = summaries.null_counts(frames).to_numpy() == 0
        return self._wrap(frames.map(lambda frame: frame.loc[:, has_no_nulls]))

    def sample(
        self,
        frac: float,
        replace: bool = False,
        weights: Any = None,
        random_state: Any = None,
        axis: Any = 0,
    ) -> Self:
        """Draws `round(frac * rows)` rows at random from all shards, and returns them as XShards.

        Args:
            frac: The share of the rows to draw. It may be above 1 only with `replace`.
            replace: Whether a row may be drawn more than once.
            weights: The name of a column that says how likely each row is to be drawn.
            random_state: A seed, which repeats the draw on the same shards.
            axis: 0 to draw rows, or 1 to draw columns.
        """
        frames = self._frames("sample")
        return self._wrap(sampling.sample(frames, frac, replace, weights, random_state, axis))

    def sample_to_pdf(
        self,
        frac: float,
        replace: bool = False,
        weights: Any = None,
        random_state: Any = None,
        axis: Any = 0,
    ) -> pd.DataFrame:
        """Draws rows as `sample` does, and returns them as one pandas DataFrame on the driver.

        Args:
            frac: The share of the rows to draw. It may be above 1 only with `replace`.
            replace: Whether a row may be drawn more than once.
            weights: The name of a column that says how likely each row is to be drawn.
            random_state: A seed, which repeats the draw on the same shards.
            axis: 0 to draw rows, or 1 to draw columns.
        """
        return self.sample(frac, replace, weights, random_state, axis).concat_to_pdf()

    def concat_to_pdf(self, axis: Any = 0) -> pd.DataFrame:
        """Returns all the shards as one pandas DataFrame on the driver.

        Args:
            axis: 0 to put the shards below each other, or 1 to put them side by side.
        """
        return summaries.concat(self._shards, axis)

    def get_null_sum(self) -> pd.DataFrame:
        """Counts the nulls of each column.

        Returns:
            A DataFrame that is indexed by column name, with the name in `col` and the count in
            `total`.
        """
        counts = summaries.null_counts(self._frames("get_null_sum"))
        return pd.DataFrame({"col": counts.index, "total": counts})

    def describe(self, cols: Any = None) -> pd.DataFrame:
        """Returns what pandas' `describe` would return, with exact quartiles.

        Args:
            cols: The column to describe, or a list of them. By default, pandas' own choice applies.
        """
        return summaries.describe(self._frames("describe"), cols)

    def max_values(self, col_name: Any) -> Any:
        """Returns the greatest value of the column `col_name`, ignoring nulls."""
        return summaries.maximum(self._frames("max_values"), col_name)

    def unique(self) -> Any:
        """Returns the distinct values of Series shards, in order of appearance."""
        return summaries.unique(self._shards)

    def assembleFeatureLabelCols(self, featureCols: Any, labelCols: Any = None) -> Self:
        """Turns each frame into a dict `{"x": x, "y": y}` of matrices, for an estimator.

        Args:
            featureCols: The columns of `x`. A column of arrays takes one place for each of its
                values.
            labelCols: The columns of `y`. Without them, the dicts have only `x`.
        """
        frames = self._frames("assembleFeatureLabelCols")
        return self._wrap(features.assemble(frames, featureCols, labelCols))

    def to_spark_df(self) -> DataFrame:
        """Returns the rows as a Spark DataFrame, in order and without the index.

        Column names become text, and NaN becomes null.
        """
        from orca.data._shards.spark_dataframe import to_spark_df  # This loads pyspark.

        return to_spark_df(self._frames("to_spark_df"), OrcaContext.get_spark_session())

    def _wrap(self, shards: ShardRDD) -> Self:
        return type(self)(shards)

    def _frames(self, method: str) -> ShardedFrame:
        return ShardedFrame(self._shards, method)

    def __len__(self) -> int:
        return self.len()

    def __bool__(self) -> bool:
        return True  # Otherwise `if shards:` would call `len`, which runs a job.

    __iter__ = None  # Otherwise Python would iterate through shards[0], shards[1] and so on.

    def __reduce__(self) -> Any:
        raise TypeError(
            "SparkXShards cannot be pickled, or used inside a function that runs on shards. Use "
            "zip or merge, or collect them into a SharedValue."
        )

    def __repr__(self) -> str:
        return f"SparkXShards({'cached' if self.is_cached() else 'not cached'})"


class SharedValue:
    """Sends a large value to each executor only once. Functions on shards read it as `.value`.

    Args:
        data: Any object that can be pickled.
    """

    def __init__(self, data: Any) -> None:
        self._broadcast = OrcaContext.get_spark_context().broadcast(data)

    @property
    def value(self) -> Any:
        """The data, which can be read on the driver or in an executor."""
        return self._broadcast.value

    def unpersist(self) -> None:
        """Frees the executors' copies. They are sent again if they are needed."""
        self._broadcast.unpersist()


def _check_count(argument: str, value: Any, minimum: int | None = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentError(f"{argument} must be a whole number, not {value!r}.")
    if minimum is not None and int(value) < minimum:
        raise ArgumentError(f"{argument} must be at least {minimum}, not {value}.")
    return int(value)

"""XShards: data in pieces that Python functions transform in Spark's executors.

docs/xshards.md describes every method.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Self

from learn.errors import ArgumentError, DataError
from orca.common import OrcaContext
from orca.data._shards import arrays, layout, pickles, rows
from orca.data._shards.contents import Contents, Holds
from orca.data._shards.pandas_methods import PandasMethods, checked_count
from orca.data._shards.stage import Stage
from orca.learn import _arguments as arguments

if TYPE_CHECKING:
    from pyspark import RDD

__all__ = ["SharedValue", "SparkXShards", "XShards"]


class XShards:
    """A collection of shards, each any Python object."""

    @staticmethod
    def partition(data: Any, num_shards: int | None = None) -> SparkXShards:
        """Splits an array or a frame, or tuples, lists and dicts of them, evenly on axis 0.

        By default there is one shard for each core.
        """
        rows.checked_length(data)
        if num_shards is not None:
            num_shards = checked_count("num_shards", num_shards)
        sc = OrcaContext.get_spark_context()
        shards = rows.split(data, num_shards or sc.defaultParallelism)
        return SparkXShards._of(Stage(sc.parallelize(shards, len(shards))), origin=Holds.ROWS)

    @staticmethod
    def load_pickle(
        path: Any, minPartitions: int | None = None, *, trusted: bool = False
    ) -> SparkXShards:
        """What `save_pickle` wrote, in its order.

        Args:
            trusted: Allows other objects than arrays, frames, images and plain values. Loading
                those runs code from the files.
        """
        if minPartitions is not None:
            minPartitions = checked_count("minPartitions", minPartitions)
        sc, trusted = OrcaContext.get_spark_context(), arguments.trust(trusted)
        rdd = pickles.load(sc, path, minPartitions, trusted=trusted)
        return SparkXShards._of(Stage(rdd), origin=pickles.holds(path))


class SparkXShards(XShards, PandasMethods):
    """An RDD of shards, cached and computed at once unless it is `transient`.

    `class_name` is accepted for Orca's sake. The shards' type is found by looking at them.
    """

    _is_lazy = False

    def __init__(self, rdd: RDD, transient: bool = False, class_name: Any = None) -> None:
        self._stage = Stage.of(rdd)
        self._contents = Contents(self._stage)
        if not transient:
            self._keep()

    def _keep(self) -> None:
        self.cache()
        if OrcaContext._eager_mode:
            self.compute()

    @classmethod
    def lazy(cls, rdd: RDD, class_name: Any = None) -> Self:
        """Neither cached nor computed, and nor is what is made from it."""
        return cls._of(Stage.of(rdd), is_lazy=True)

    @classmethod
    def _of(
        cls, stage: Stage, *, is_lazy: bool = False, origin: Holds | Contents = Holds.UNKNOWN
    ) -> Self:
        shards = cls(stage.rdd, transient=True)
        shards._is_lazy, shards._contents = is_lazy, Contents(stage, origin)
        if not is_lazy:
            shards._keep()
        return shards

    def _child(self, stage: Stage, origin: Holds | Contents = Holds.UNKNOWN) -> Self:
        return self._of(stage, is_lazy=self._is_lazy, origin=origin)

    @property
    def _are_records(self) -> bool:
        """Whether each shard is one example, such as an image, and not rows of them."""
        return self._contents.are_records

    @property
    def rdd(self) -> RDD:
        """Spark's RDD, with a shard as each element."""
        return self._stage.rdd

    def transform_shard(self, func: Callable[..., Any], *args: Any) -> Self:
        """`func(shard, *args)` of each shard. It gets a copy, which it may change."""
        if not callable(func):
            raise ArgumentError(f"transform_shard takes a function of a shard, not {func!r}.")
        stage = self._stage.map(lambda shard: func(shard, *args))
        return self._child(stage, self._contents)

    def __getitem__(self, key: Any) -> Self:
        """`shard[key]` of each shard."""

        def item(shard: Any) -> Any:
            try:
                return shard[key]
            except (LookupError, TypeError):
                known = f"the keys {list(shard.keys())}" if hasattr(shard, "keys") else "no keys"
                raise ArgumentError(
                    f"There is no {key!r} in a {type(shard).__name__} shard, which has {known}. "
                    "Check the name or the position."
                ) from None

        return self.transform_shard(item)

    def split(self) -> list[Self]:
        """XShards for each place in shards that are tuples or lists. Others give `[self]`."""
        stage = self._stage.steady()
        survey = stage.survey()
        if not survey.widths:
            return [self]
        if len(survey.widths) > 1 or survey.kinds.keys() - {"tuple", "list"}:
            raise DataError(
                "split needs every shard to be a tuple or a list of one length. Make them alike "
                "with transform_shard."
            )
        places = map(itemgetter, range(*survey.widths))
        return [self._child(stage.map(place), self._contents) for place in places]

    def zip(self, other: SparkXShards) -> Self:
        """Pairs of shards: by partition after `partition_by`, else with their rows lined up."""
        if not isinstance(other, SparkXShards):
            raise ArgumentError(f"zip takes SparkXShards, not a {type(other).__name__}.")
        return self._child(*layout.pair(self._stage, other._stage, self._contents, other._contents))

    def repartition(self, num_partitions: int) -> Self:
        """Gives one even shard in each partition, with the rows or the lists' items in order.

        Other shards, such as single examples, move whole.
        """
        parts = checked_count("num_partitions", num_partitions)
        return self._child(*layout.repartition(self._stage, parts, self._contents))

    def stack_feature_labels(self) -> Self:
        """From shards of (feature, label) to one float32 {"x", "y"} for each partition."""
        stack = partial(arrays.stacked, OrcaContext._shard_size)
        return self._child(self._stage.map_partitions(stack))

    def collect(self) -> list[Any]:
        """Every shard, on the driver."""
        return self._stage.collect()

    def take(self, n: int) -> list[Any]:
        """The first `n` shards."""
        return self._stage.take(checked_count("n", n, least=0))

    def first(self) -> Any:
        """The first shard."""
        if not (found := self.take(1)):
            raise DataError("There are no shards, and so no first one. Check how they were made.")
        return found[0]

    def head(self, n: int = 5) -> Any:
        """The first `n` rows, from as many shards as it takes."""
        return layout.head(self._stage, checked_count("n", n, least=None), self._contents)

    def num_partitions(self) -> int:
        """Of the RDD. A partition may hold any number of shards."""
        return self.rdd.getNumPartitions()

    def len(self) -> int:
        """The rows of all shards. A shard with no length counts as one."""
        return layout.length(self._stage, self._contents)

    def save_pickle(self, path: Any, batchSize: int = 10) -> Self:
        """Writes a new folder, for `XShards.load_pickle`."""
        pickles.save(self._stage, path, checked_count("batchSize", batchSize), self._contents)
        return self

    def cache(self) -> Self:
        """Keeps the shards once they are computed, for as long as this object is in use."""
        self._stage.cache()
        return self

    def uncache(self) -> Self:
        """Frees them now. The next use computes them again."""
        self._stage.uncache()
        return self

    def is_cached(self) -> bool:
        """Whether Spark keeps the shards, which may not be computed yet."""
        return self.rdd.is_cached

    def compute(self) -> Self:
        """Computes the shards now, which fills the cache if there is one."""
        self._stage.survey()
        self._contents.settle()
        return self

    def to_lazy(self) -> Self:
        """The same shards, whose transformations wait until a result is asked for."""
        stage = self._stage.map(lambda shard: shard)
        return self._of(stage, is_lazy=True, origin=self._contents)

    def __len__(self) -> int:
        return self.len()

    def __bool__(self) -> bool:
        return True  # or `if shards:` would run a job

    __iter__ = None  # or Python would try shards[0], shards[1] and so on

    def __reduce__(self) -> Any:
        raise TypeError(
            "SparkXShards cannot be pickled, or used inside a function that runs on shards. Use "
            "zip or merge, or collect them into a SharedValue."
        )

    def __repr__(self) -> str:
        return f"SparkXShards({'cached' if self.is_cached() else 'not cached'})"


class SharedValue:
    """Sends `data` to each executor once. Functions on shards read it as `.value`."""

    def __init__(self, data: Any) -> None:
        self._broadcast = OrcaContext.get_spark_context().broadcast(data)

    @property
    def value(self) -> Any:
        """The data, on the driver or in an executor."""
        return self._broadcast.value

    def unpersist(self) -> None:
        """Frees the executors' copies. They are sent again if they are needed."""
        self._broadcast.unpersist()

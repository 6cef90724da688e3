"""The RDD behind XShards, with the lifetime of its cache and what is known about its shards."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING, Any

from learn import errors
from orca.data._shards.stats import ShardStats
from orca.data._shards.task_errors import reraise_task_errors
from ray_context.errors import ContextError

if TYPE_CHECKING:
    from pyspark import RDD

_BY_RDD_ID: weakref.WeakValueDictionary[int, ShardRDD] = weakref.WeakValueDictionary()
# The garbage collector may run in the middle of a call to the JVM, so a finalizer only adds its RDD
# to this queue. The next `cache()` unpersists them.
_UNUSED_RDDS: deque[RDD] = deque()


class ShardKind(Enum):
    """Whether each shard is a batch of rows or a single example. Saved shards store the value.

    The shards alone cannot always tell: an image and its mask look like two arrays of rows.
    """

    ROWS = "rows"
    EXAMPLES = "examples"
    UNKNOWN = "unknown"


class ShardRDD:
    """An RDD whose elements are shards.

    Its cache lasts as long as this object, which is kept alive by the XShards that wrap it and by
    any child that may still have to read it.

    Args:
        parents: The ShardRDDs that `rdd` is computed from.
        origin: The kind of the shards, or the parent that they were mapped from one by one. In the
            second case the kind is inferred when it is first needed, so lazy shards stay lazy.
        is_lazy: Whether XShards leave this RDD and its children uncached and uncomputed.
        is_keyed: Whether `partition_by` chose the partition of each row.
    """

    def __init__(
        self,
        rdd: RDD,
        *parents: ShardRDD,
        origin: ShardKind | ShardRDD = ShardKind.UNKNOWN,
        is_lazy: bool = False,
        is_keyed: bool = False,
    ) -> None:
        self.rdd = rdd
        self.is_lazy = is_lazy
        self.is_keyed = is_keyed
        self._parents = parents
        self._origin = origin
        self._stats: ShardStats | None = None
        self._finalizer: weakref.finalize | None = None
        _BY_RDD_ID[id(rdd)] = self

    @staticmethod
    def of(rdd: Any) -> ShardRDD:
        """Returns the ShardRDD that already wraps `rdd`, as for `xshards.rdd`, or a new one."""
        from pyspark import RDD

        if not isinstance(rdd, RDD):
            raise errors.ArgumentError(
                f"SparkXShards takes an RDD of shards, not a {type(rdd).__name__}. For arrays or "
                "a pandas DataFrame, call XShards.partition."
            )
        # The user may have mapped it from the RDD of other XShards, whose cache it then needs.
        ancestor: Any = rdd
        while ancestor is not None and (wrapper := _BY_RDD_ID.get(id(ancestor))) is None:
            ancestor = getattr(ancestor, "prev", None)
        if wrapper is None:
            return ShardRDD(rdd)
        return wrapper if ancestor is rdd else ShardRDD(rdd, wrapper, is_keyed=wrapper.is_keyed)

    def derive(
        self,
        rdd: RDD,
        *other_parents: ShardRDD,
        origin: ShardKind | ShardRDD = ShardKind.UNKNOWN,
        is_keyed: bool = False,
    ) -> ShardRDD:
        """Wraps an RDD that is computed from this one. It is lazy if this one is."""
        return ShardRDD(
            rdd, self, *other_parents, origin=origin, is_lazy=self.is_lazy, is_keyed=is_keyed
        )

    def map(self, function: Callable[[Any], Any]) -> ShardRDD:
        self._check_spark_is_running()
        return self.derive(self.rdd.map(function), origin=self, is_keyed=self.is_keyed)

    def map_partitions(self, function: Callable[[Any], Any]) -> ShardRDD:
        self._check_spark_is_running()
        return self.derive(self.rdd.mapPartitions(function), is_keyed=self.is_keyed)

    def copy(self, *, is_lazy: bool) -> ShardRDD:
        """Returns the same shards in a new RDD, which can be cached apart from this one."""
        self._check_spark_is_running()
        rdd = self.rdd.map(lambda shard: shard)
        return ShardRDD(rdd, self, origin=self._origin, is_lazy=is_lazy, is_keyed=self.is_keyed)

    def collect(self) -> list[Any]:
        self._check_spark_is_running()
        return collect(self.rdd)

    def take(self, count: int) -> list[Any]:
        self._check_spark_is_running()
        with reraise_task_errors():
            return self.rdd.take(count)

    def cache(self) -> ShardRDD:
        from pyspark import StorageLevel

        self._check_spark_is_running()
        _unpersist_unused_rdds()
        if not self.rdd.is_cached:
            # The cache spills to disk, so nothing is evicted and computed a second time.
            self.rdd.persist(StorageLevel.MEMORY_AND_DISK)
            self._finalizer = weakref.finalize(self, _UNUSED_RDDS.append, self.rdd)
            self._stats = None
        return self

    def with_cache(self) -> ShardRDD:
        """Returns this ShardRDD if it is cached, and otherwise a cached copy.

        An operation that reads the shards twice calls this first, because a random transformation
        would give it other rows the second time.
        """
        self._check_spark_is_running()
        return self if self.rdd.is_cached else self.copy(is_lazy=self.is_lazy).cache()

    def uncache(self) -> None:
        if self._finalizer is not None:
            self._finalizer.detach()
        self._stats = None
        _unpersist(self.rdd)

    def leave_cache_to_spark(self) -> None:
        """Stops Python's garbage collector from freeing this cache and those of the parents.

        A Spark DataFrame reads them through references that only the JVM sees. Spark frees them
        when those are gone.
        """
        if self._finalizer is not None:
            self._finalizer.detach()
        for parent in self._parents:
            parent.leave_cache_to_spark()

    def stats(self, *, allow_stale: bool = False) -> ShardStats:
        """Returns the shards' sizes and types, and computes the shards unless they are cached.

        With `allow_stale`, the result of an earlier computation of uncached shards will do.
        """
        if self._stats is not None and (self.rdd.is_cached or allow_stale):
            return self._stats
        self._check_spark_is_running()
        partitions = collect(self.rdd.mapPartitions(lambda shards: [ShardStats.of(shards)]))
        stats = self._stats = ShardStats.merge(partitions)
        if self.rdd.is_cached:
            # Nothing needs the parents any more, so their caches can be freed.
            self._origin, self._parents = self.kind(), ()
        return stats

    def kind(self) -> ShardKind:
        if self.holds_examples:
            return ShardKind.EXAMPLES
        are_rows = self.stats(allow_stale=True).all_have_rows and self.descends_from_rows
        return ShardKind.ROWS if are_rows else ShardKind.UNKNOWN

    def can_slice(self) -> bool:
        """Returns whether the shards are batches of rows, which may be sliced and concatenated."""
        stats = self.stats(allow_stale=True)
        if not (stats.types and stats.all_have_rows):
            return False
        return self.descends_from_rows if stats.sequence_lengths else not self.holds_examples

    @cached_property
    def holds_examples(self) -> bool:
        """Whether each shard is known to be one example, such as an image with its label."""
        origin = self._origin
        if isinstance(origin, ShardRDD):
            comes_from_examples = origin.holds_examples
        else:
            comes_from_examples = origin is ShardKind.EXAMPLES
        if not comes_from_examples:
            return False
        # A function may have turned the examples into frames or dicts of rows.
        stats = self._stats or ShardStats.of(self.take(1))
        return not (stats.all_tables or (stats.all_have_rows and list(stats.types) == ["dict"]))

    @cached_property
    def descends_from_rows(self) -> bool:
        """Whether the shards are tables, or were mapped from rows in a way that keeps them rows."""
        origin, stats = self._origin, self.stats(allow_stale=True)
        if origin is ShardKind.ROWS or stats.all_tables:
            return True
        if not (isinstance(origin, ShardRDD) and stats.all_have_rows and origin.descends_from_rows):
            return False
        # A function may also turn rows, such as paths, into an example or a list of examples. So it
        # must have kept either the length of the tuples or each shard's number of rows.
        before = origin.stats(allow_stale=True)
        same_sequences = stats.types == before.types and (
            stats.sequence_lengths == before.sequence_lengths != set()
        )
        return same_sequences or stats.lengths == before.lengths

    def _check_spark_is_running(self) -> None:
        if _has_stopped(self.rdd):
            raise ContextError(
                "The Spark that held these XShards has stopped. Make them again in the running one."
            )


def collect(rdd: RDD) -> list[Any]:
    """Collects any RDD under `reraise_task_errors`."""
    with reraise_task_errors():
        return rdd.collect()


def _unpersist_unused_rdds() -> None:
    with suppress(IndexError):  # the queue is empty
        while True:
            _unpersist(_UNUSED_RDDS.popleft())


def _unpersist(rdd: RDD) -> None:
    if rdd.is_cached and not _has_stopped(rdd):
        rdd.unpersist()


def _has_stopped(rdd: RDD) -> bool:
    return rdd.context._jsc is None  # PySpark has no public test for a stopped context.

"""An RDD of shards, and how long Spark keeps it."""

from __future__ import annotations

import re
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from learn import errors
from orca.data._shards.survey import Survey
from ray_context.errors import ContextError

if TYPE_CHECKING:
    from pyspark import RDD

_OWN_ERROR = re.compile(r"^learn\.errors\.(\w+Error): (.*)$", re.MULTILINE)

_STAGES: weakref.WeakValueDictionary[int, Stage] = weakref.WeakValueDictionary()  # by id(rdd)
# The collector may run in the middle of a call to the JVM, so it only takes note.
_ABANDONED: deque[RDD] = deque()


class Stage:
    """Its cache lasts while it is referred to: by XShards, or by a child that may yet read it."""

    def __init__(self, rdd: RDD, *parents: Stage, is_keyed: bool = False) -> None:
        self.rdd = rdd
        self.is_keyed = is_keyed  # a row's key chose its partition
        self._parents = parents
        self._survey: Survey | None = None
        self._release: weakref.finalize | None = None
        _STAGES[id(rdd)] = self

    @staticmethod
    def of(rdd: Any) -> Stage:
        """For a user's RDD, which may be that of other XShards, or be mapped from one."""
        from pyspark import RDD

        if not isinstance(rdd, RDD):
            raise errors.ArgumentError(
                f"SparkXShards takes an RDD of shards, not a {type(rdd).__name__}. For arrays or "
                "a pandas DataFrame, call XShards.partition."
            )
        source: Any = rdd
        while source is not None and (known := _STAGES.get(id(source))) is None:
            source = getattr(source, "prev", None)
        if known is None:
            return Stage(rdd)
        return known if source is rdd else Stage(rdd, known, is_keyed=known.is_keyed)

    def then(self, rdd: RDD, *others: Stage, is_keyed: bool = False) -> Stage:
        return Stage(rdd, self, *others, is_keyed=is_keyed)

    def map(self, function: Callable[[Any], Any]) -> Stage:
        self._check_running()
        return self.then(self.rdd.map(function), is_keyed=self.is_keyed)

    def map_partitions(self, function: Callable[[Any], Any]) -> Stage:
        self._check_running()
        return self.then(self.rdd.mapPartitions(function), is_keyed=self.is_keyed)

    def cache(self) -> Stage:
        from pyspark import StorageLevel

        self._check_running()
        _release_abandoned()
        if not self.rdd.is_cached:
            # With the disk behind it nothing is evicted, and so nothing is computed twice.
            self.rdd.persist(StorageLevel.MEMORY_AND_DISK)
            self._release = weakref.finalize(self, _ABANDONED.append, self.rdd)
            self._survey = None
        return self

    def uncache(self) -> None:
        if self._release is not None:
            self._release.detach()
        self._survey = None
        _unpersist(self.rdd)

    def leave_to_spark(self) -> None:
        """For readers that Python cannot see. Spark frees the cache when the JVM has none left."""
        if self._release is not None:
            self._release.detach()
        for parent in self._parents:
            parent.leave_to_spark()

    @property
    def known_survey(self) -> Survey | None:
        return self._survey if self.rdd.is_cached else None

    def survey(self) -> Survey:
        """Computes the shards, unless they are computed and cached."""
        if (known := self.known_survey) is not None:
            return known
        self._check_running()
        survey = Survey.of_all(collect(self.rdd.mapPartitions(Survey.of_partition)))
        if self.rdd.is_cached:
            self._survey, self._parents = survey, ()
        return survey

    def steady(self) -> Stage:
        """The same shards, cached, for work that reads them twice and must see the same rows."""
        self._check_running()
        return self if self.rdd.is_cached else self.map(lambda shard: shard).cache()

    def collect(self) -> list[Any]:
        self._check_running()
        return collect(self.rdd)

    def take(self, count: int) -> list[Any]:
        self._check_running()
        with own_errors():
            return self.rdd.take(count)

    def _check_running(self) -> None:
        if self.rdd.context._jsc is None:
            raise ContextError(
                "The Spark that held these XShards has stopped. Make them again in the running one."
            )


def collect(rdd: RDD) -> list[Any]:
    with own_errors():
        return rdd.collect()


@contextmanager
def own_errors() -> Iterator[None]:
    """Raises an executor's complaint about the input as itself, and not within Java's trace."""
    from py4j.protocol import Py4JJavaError

    try:
        yield
    except Py4JJavaError as error:
        if found := _OWN_ERROR.search(str(error)):
            raise getattr(errors, found[1])(found[2]) from None
        raise


def _release_abandoned() -> None:
    with suppress(IndexError):
        while True:
            _unpersist(_ABANDONED.popleft())


def _unpersist(rdd: RDD) -> None:
    if rdd.is_cached and rdd.context._jsc is not None:
        rdd.unpersist()

"""A SparkContext and an RDD that run in the test's own process, so that no JVM has to start.

As in Spark, functions are pickled, nothing runs until a result is asked for, a cache holds pickles,
and a shuffle delivers in no useful order. Methods such as `map`, `groupByKey` and `cogroup` are
PySpark's own, on top of the few that are replaced here.
"""

import pickle
import weakref
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

from pyspark import RDD, cloudpickle
from pyspark.serializers import CPickleSerializer

from orca import OrcaContext

_ACCUMULATORS = weakref.WeakValueDictionary()


def install(monkeypatch):
    """Makes orca use a new FakeContext until the test ends, and returns it."""
    context = FakeContext()
    monkeypatch.setattr(OrcaContext, "get_spark_context", lambda: context)
    monkeypatch.setenv("PYTHONHASHSEED", "0")  # PySpark's partitioner insists on it.
    return context


class FakeContext:
    defaultParallelism = 2
    _jsc = "running"

    def parallelize(self, items, parts):
        pickles = [
            pickle.dumps(items[len(items) * n // parts : len(items) * (n + 1) // parts])
            for n in range(parts)
        ]
        return FakeRDD(self, parts, lambda: map(pickle.loads, pickles))

    def accumulator(self, value, param):
        return FakeAccumulator(value)

    def pickleFile(self, address, min_partitions):
        return self.parallelize(pickle.loads(_path(address).read_bytes()), 1)


class FakeAccumulator:
    """Holds a list. A task's unpickled copy is the same object, so its additions arrive."""

    def __init__(self, value):
        self.value = value
        _ACCUMULATORS[id(self)] = self

    def __reduce__(self):
        return _find_accumulator, (id(self),)

    def add(self, items):
        self.value = pickle.loads(pickle.dumps(items)) + self.value  # in no useful order


def _find_accumulator(key):
    return _ACCUMULATORS[key]


class FakeRDD(RDD):
    _jrdd_deserializer = CPickleSerializer()

    def __init__(self, ctx, parts, compute, prev=None):
        self.ctx, self.prev, self.is_cached = ctx, prev, False
        self._parts, self._compute, self._cache = parts, compute, None

    def __repr__(self):
        return "FakeRDD"

    @property
    def _jrdd(self):
        return SimpleNamespace(count=lambda: len(self.collect()))

    def _memory_limit(self):
        return 1 << 20  # in MB, so that nothing spills

    def _partitions(self):
        content = self._cache or pickle.dumps([list(part) for part in self._compute()])
        self._cache = content if self.is_cached else None
        return pickle.loads(content)

    def getNumPartitions(self):
        return self._parts

    def persist(self, level):
        self.is_cached = True
        return self

    def unpersist(self):
        self.is_cached, self._cache = False, None

    def collect(self):
        return list(chain.from_iterable(self._partitions()))

    def take(self, count):
        return self.collect()[:count]

    def mapPartitionsWithIndex(self, function, preservesPartitioning=False):
        shipped = cloudpickle.loads(cloudpickle.dumps(function))

        def compute():
            return [shipped(n, iter(part)) for n, part in enumerate(self._partitions())]

        return FakeRDD(self.ctx, self._parts, compute, self)

    def partitionBy(self, parts, partitioner):
        def compute():
            pairs = self.collect()[::-1]
            assert all(0 <= partitioner(key) < parts for key, _ in pairs)
            return [[pair for pair in pairs if partitioner(pair[0]) == n] for n in range(parts)]

        return FakeRDD(self.ctx, parts, compute)

    def union(self, other):
        parts = self._parts + other._parts
        return FakeRDD(self.ctx, parts, lambda: self._partitions() + other._partitions())

    def zip(self, other):
        def compute():
            both = zip(self._partitions(), other._partitions(), strict=True)
            return [zip(*pair, strict=True) for pair in both]

        return FakeRDD(self.ctx, self._parts, compute)

    def _reserialize(self, serializer):
        return SimpleNamespace(_jrdd=self)

    def saveAsObjectFile(self, address):
        _path(address).mkdir()
        (_path(address) / "part-00000").write_bytes(pickle.dumps(self.collect()))


def _path(address):
    return Path(address.removeprefix("file://"))

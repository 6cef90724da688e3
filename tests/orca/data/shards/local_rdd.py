"""The few RDD calls that XShards make, in one process, so that their logic is tested in bulk.

As in Spark, functions are pickled, nothing runs until it is asked for, a cache holds pickles, and
a shuffle delivers in no useful order.
"""

import pickle
from itertools import chain

from pyspark import RDD, cloudpickle


class LocalContext:
    defaultParallelism = 2
    _jsc = "running"

    def parallelize(self, items, parts):
        saved = [
            pickle.dumps(items[len(items) * n // parts : len(items) * (n + 1) // parts])
            for n in range(parts)
        ]
        return LocalRDD(self, parts, lambda: map(pickle.loads, saved))


class LocalRDD(RDD):
    def __init__(self, ctx, parts, compute, prev=None):
        self.ctx, self.prev, self.is_cached = ctx, prev, False
        self._parts, self._compute, self._saved = parts, compute, None

    def __repr__(self):
        return "LocalRDD"

    def _partitions(self):
        saved = self._saved or pickle.dumps([list(part) for part in self._compute()])
        self._saved = saved if self.is_cached else None
        return pickle.loads(saved)

    def getNumPartitions(self):
        return self._parts

    def persist(self, level):
        self.is_cached = True

    def unpersist(self):
        self.is_cached, self._saved = False, None

    def collect(self):
        return list(chain.from_iterable(self._partitions()))

    def take(self, count):
        return self.collect()[:count]

    def mapPartitionsWithIndex(self, function, preservesPartitioning=False):
        sent = cloudpickle.loads(cloudpickle.dumps(function))

        def compute():
            return [sent(n, iter(part)) for n, part in enumerate(self._partitions())]

        return LocalRDD(self.ctx, self._parts, compute, self)

    def partitionBy(self, parts, choose):
        def compute():
            pairs = self.collect()[::-1]
            assert all(0 <= choose(key) < parts for key, _ in pairs)
            return [[pair for pair in pairs if choose(pair[0]) == n] for n in range(parts)]

        return LocalRDD(self.ctx, parts, compute)

    def union(self, other):
        parts = self._parts + other._parts
        return LocalRDD(self.ctx, parts, lambda: self._partitions() + other._partitions())

    def zip(self, other):
        def compute():
            both = zip(self._partitions(), other._partitions(), strict=True)
            return [zip(*pair, strict=True) for pair in both]

        return LocalRDD(self.ctx, self._parts, compute)

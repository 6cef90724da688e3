"""Keeps dynamic allocation from taking the executors that hold Ray's nodes.

Spark sees such an executor as idle, since Ray takes no task slot. It spares one that holds a cached
block, so each gets one.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from py4j.protocol import Py4JError
from pyspark import RDD, InheritableThread, SparkContext

from ray_context.spark import executors, session


class Pins:
    """Does nothing unless dynamic allocation is on."""

    def __init__(self, sc: SparkContext) -> None:
        self._sc = sc
        self._rdds: list[RDD[Any]] = []
        self._visits: dict[str, executors.Visit] = {}
        self._closed = threading.Event()
        conf = dict(sc.getConf().getAll())
        self._is_needed = executors.is_dynamic(conf)
        if self._is_needed and (timeout := _timeout_despite_blocks(conf)):
            InheritableThread(self._keep_busy, args=(timeout / 3,), daemon=True).start()

    def add(self, wanted: Collection[str], seconds: float) -> None:
        if not self._is_needed:
            return
        rdds: list[RDD[Any]] = []
        try:
            visits = executors.on_each(self._sc, wanted, str, "Keep for Ray", seconds, cached=rdds)
        finally:
            self._rdds += rdds
        self._visits = {**self._visits, **visits}
        # The other executors that the tasks came to are free to go.
        kept = {(visit.rdd.id(), visit.partition) for visit in visits.values()}
        jvm = session.jvm().org.apache.spark
        for rdd in rdds:
            for block in {(rdd.id(), part) for part in range(rdd.getNumPartitions())} - kept:
                master = jvm.SparkEnv.get().blockManager().master()
                master.removeBlock(jvm.storage.RDDBlockId(*block))

    def close(self) -> None:
        self._closed.set()
        with suppress(Py4JError, OSError):
            for rdd in self._rdds if session.live_context() is self._sc else ():
                rdd.unpersist()

    def _keep_busy(self, interval: float) -> None:
        """A task on its block starts the executor's idle time anew."""
        while not self._closed.wait(interval) and session.live_context() is self._sc:
            with suppress(Py4JError, OSError):
                self._sc.setJobDescription("Keep for Ray")
                alive = {executor.id for executor in executors.list_live(self._sc)}
                for rdd in list(self._rdds):
                    visits = [v for name, v in self._visits.items() if name in alive]
                    if parts := [visit.partition for visit in visits if visit.rdd is rdd]:
                        self._sc.runJob(rdd, list, parts)


def _timeout_despite_blocks(conf: Mapping[str, str]) -> int | None:
    """The seconds after which Spark takes an idle executor even with a cached block."""
    served_elsewhere = conf.get("spark.shuffle.service.fetch.rdd.enabled", "").lower() == "true"
    timeout = conf.get("spark.dynamicAllocation.cachedExecutorIdleTimeout")
    if served_elsewhere:
        timeout = conf.get("spark.dynamicAllocation.executorIdleTimeout", "60s")
    if timeout is None:
        return None
    seconds = session.jvm().org.apache.spark.network.util.JavaUtils.timeStringAsSec(timeout)
    return min(seconds, 3600)

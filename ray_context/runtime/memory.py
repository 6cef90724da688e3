"""Works out how much of an executor's container is left for Ray, and how Ray divides that."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ray_context.arguments import size_in_bytes
from ray_context.errors import ResourceError

MIB = 1 << 20
_DAEMONS = 512 * MIB  # the raylet, its agents, and the actor that owns the node's rows
_WORKER = 1024 * MIB  # for each core: one worker process with a framework loaded
_MIN_WORKER = 384 * MIB
_MIN_STORE = 80 * MIB  # Ray refuses less
_MIN_REDUCED_STORE = 256 * MIB  # a store that would have to shrink below this goes on disk
_MIN_JVM_OVERHEAD = 384 * MIB
OVERHEAD = "spark.executor.memoryOverhead"


@dataclass(frozen=True)
class NodeMemory:
    """The bytes of one Ray node. The object store is a part of the total."""

    total: int
    store: int

    @staticmethod
    def of(
        heap: int,
        cores: int,
        *,
        total: int | None,
        store: int | None,
        is_fixed_by_spark: bool = False,
    ) -> NodeMemory:
        """Fills in the sizes that are None. Raises ResourceError if `total` is too small for Ray.

        `heap` is the executor's JVM heap. `is_fixed_by_spark` means that Spark's settings determine
        `total`, so that no argument of the context can change it.
        """
        if total is None:
            store = store or max(heap // 2, _MIN_STORE)
            return NodeMemory(store + _DAEMONS + cores * _WORKER, store)
        minimum = (store or _MIN_STORE) + _DAEMONS + _MIN_WORKER
        if total < minimum:
            recommended = NodeMemory.of(heap, cores, total=None, store=store).total
            remedy = f'Pass extra_executor_memory_for_ray="{recommended // MIB}m".'
            if is_fixed_by_spark:
                overhead_mib = math.ceil((recommended + jvm_overhead(heap)) / MIB)
                remedy = f"Start Spark with {OVERHEAD}={overhead_mib}m."
            raise ResourceError(
                f"Each executor's container leaves Ray {max(total, 0) // MIB} MiB, and Ray needs "
                f"at least {minimum // MIB} MiB for its object store, its daemons and a worker. "
                + remedy
            )
        spare = total - _DAEMONS
        return NodeMemory(total, store or max(spare - cores * _WORKER, spare // 5, _MIN_STORE))


def shared_store(store: int, hosts: Sequence[tuple[str, int]], *, is_requested: bool) -> int | None:
    """Returns the store size that fits in shared memory, or None if stores must go on disk.

    `hosts` has each node's address and free shared memory. Ray's own check assumes one node on a
    host, and a store that outgrows shared memory crashes. A size that the user has requested is
    never reduced.
    """
    nodes = Counter(address for address, _ in hosts)
    room = min(free * 9 // 10 // nodes[address] for address, free in hosts)
    if room >= store:
        return store
    return None if is_requested or room < _MIN_REDUCED_STORE else room


def jvm_overhead(heap: int) -> int:
    """Returns what Spark sets aside for the JVM's own use beyond its heap."""
    return max(heap // 10, _MIN_JVM_OVERHEAD)


def executor_heap(conf: Mapping[str, str]) -> int:
    return spark_size(conf, "spark.executor.memory") or 1024 * MIB


def left_for_ray(conf: Mapping[str, str]) -> int:
    """Returns the part of an executor's container that the JVM does not need."""
    heap = executor_heap(conf)
    on_kubernetes = conf.get("spark.master", "").startswith("k8s:")
    factor = conf.get("spark.executor.memoryOverheadFactor") or (
        conf.get("spark.kubernetes.memoryOverheadFactor", "0.1") if on_kubernetes else "0.1"
    )
    floor = spark_size(conf, "spark.executor.minMemoryOverhead") or _MIN_JVM_OVERHEAD
    overhead = spark_size(conf, OVERHEAD) or max(int(heap * float(factor)), floor)
    return overhead - jvm_overhead(heap)


def spark_size(conf: Mapping[str, str], key: str) -> int | None:
    """Returns one of Spark's memory settings in bytes, or None. A bare number means MiB."""
    value = conf.get(key, "0").strip()
    if value.rstrip("kKmMgGtTbB") == "0":
        return None
    return size_in_bytes(key, f"{value}m" if value.isdecimal() else value)

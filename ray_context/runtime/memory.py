"""How much of an executor's container is Ray's, and how Ray divides that."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ray_context.arguments import size_in_bytes
from ray_context.errors import ResourceError

MIB = 1 << 20
_DAEMONS = 512 * MIB  # the raylet, its agents and the keeper
_WORKER = 1024 * MIB  # a core's process, with a framework loaded
_LEAST_WORKER = 384 * MIB
_LEAST_STORE = 80 * MIB  # Ray refuses less
_LEAST_CUT_STORE = 256 * MIB
_LEAST_JVM_OVERHEAD = 384 * MIB
OVERHEAD = "spark.executor.memoryOverhead"


@dataclass(frozen=True)
class NodeMemory:
    """In bytes. The object store is a part of the total."""

    total: int
    store: int

    @staticmethod
    def of(
        heap: int, cores: int, *, total: int | None, store: int | None, is_sparks: bool = False
    ) -> NodeMemory:
        """Fills in what the user has left out. ResourceError if Ray cannot live in `total`.

        `is_sparks` says that Spark's settings have fixed `total`, and no argument can change it.
        """
        if total is None:
            store = store or max(heap // 2, _LEAST_STORE)
            return NodeMemory(store + _DAEMONS + cores * _WORKER, store)
        least = (store or _LEAST_STORE) + _DAEMONS + _LEAST_WORKER
        if total < least:
            ample = NodeMemory.of(heap, cores, total=None, store=store).total
            remedy = f'Pass extra_executor_memory_for_ray="{ample // MIB}m".'
            if is_sparks:
                remedy = f"Start Spark with {OVERHEAD}={-(-(ample + jvm_overhead(heap)) // MIB)}m."
            raise ResourceError(
                f"Each executor's container leaves Ray {max(total, 0) // MIB} MiB, and Ray needs "
                f"at least {least // MIB} MiB for its object store, its daemons and a worker. "
                + remedy
            )
        spare = total - _DAEMONS
        return NodeMemory(total, store or max(spare - cores * _WORKER, spare // 5, _LEAST_STORE))


def shared_store(store: int, hosts: Sequence[tuple[str, int]], *, is_asked: bool) -> int | None:
    """The store that each node can have in shared memory, or None if it has to go on disk.

    `hosts` has each node's address and free shared memory. Ray checks for one node alone, and a
    store that outgrows shared memory crashes. A size that the user has asked for is not cut.
    """
    nodes = Counter(address for address, _ in hosts)
    room = min(free * 9 // 10 // nodes[address] for address, free in hosts)
    if room >= store:
        return store
    return None if is_asked or room < _LEAST_CUT_STORE else room


def jvm_overhead(heap: int) -> int:
    """What Spark sets aside for the JVM's own use beyond its heap."""
    return max(heap // 10, _LEAST_JVM_OVERHEAD)


def executor_heap(conf: Mapping[str, str]) -> int:
    return spark_size(conf, "spark.executor.memory") or 1024 * MIB


def left_for_ray(conf: Mapping[str, str]) -> int:
    """The part of an executor's container that the JVM does not need."""
    heap = executor_heap(conf)
    on_kubernetes = conf.get("spark.master", "").startswith("k8s:")
    factor = conf.get("spark.executor.memoryOverheadFactor") or (
        conf.get("spark.kubernetes.memoryOverheadFactor", "0.1") if on_kubernetes else "0.1"
    )
    floor = spark_size(conf, "spark.executor.minMemoryOverhead") or _LEAST_JVM_OVERHEAD
    overhead = spark_size(conf, OVERHEAD) or max(int(heap * float(factor)), floor)
    return overhead - jvm_overhead(heap)


def spark_size(conf: Mapping[str, str], key: str) -> int | None:
    """One of Spark's memory settings in bytes. A bare number is in MiB there."""
    value = conf.get(key, "0").strip()
    if value.rstrip("kKmMgGtTbB") == "0":
        return None
    return size_in_bytes(key, f"{value}m" if value.isdecimal() else value)

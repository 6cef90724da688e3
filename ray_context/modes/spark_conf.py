"""The Spark settings that every cluster mode derives from the context's arguments."""

from __future__ import annotations

from collections.abc import Mapping

from ray_context.arguments import positive_int
from ray_context.runtime import memory
from ray_context.runtime.memory import MIB, NodeMemory
from ray_context.settings import DEFAULT_CORES, Settings


def from_settings(settings: Settings) -> dict[str, str]:
    """With the user's own `conf` laid over it, so that the overhead follows their sizes."""
    cluster = settings.cluster
    result = {
        "spark.app.name": "orca",
        "spark.executor.instances": str(settings.executors or 1),
        "spark.executor.cores": str(settings.cores or DEFAULT_CORES),
        "spark.executor.memory": f"{settings.spark.memory // MIB}m",
        "spark.driver.cores": str(cluster.driver_cores),
        "spark.driver.memory": f"{cluster.driver_memory // MIB}m",
        "spark.dynamicAllocation.enabled": "false",
        **({"spark.jars": cluster.jars} if cluster.jars else {}),
        **settings.spark.conf,
    }
    return {**result, **overhead(result, settings)}


def overhead(given: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """The setting that makes room for Ray in each executor's container, unless there is one."""
    for_ray = node_memory(given, settings).total
    if memory.OVERHEAD in given:
        return {}
    for_ray = max(for_ray, memory.left_for_ray(given))  # by a factor of the user's
    total = memory.jvm_overhead(memory.executor_heap(given)) + for_ray
    return {memory.OVERHEAD: f"{-(-total // MIB)}m"}


def node_memory(given: Mapping[str, str], settings: Settings) -> NodeMemory:
    """Ray's memory on an executor that is about to be asked for with these Spark settings."""
    cores = positive_int("spark.executor.cores", given.get("spark.executor.cores", "1"))
    is_set = memory.OVERHEAD in given
    return NodeMemory.of(
        memory.executor_heap(given),
        settings.node_cores or cores,
        total=memory.left_for_ray(given) if is_set else settings.cluster.ray_memory,
        store=settings.ray.node_options.get("object_store_memory"),
        is_sparks=is_set,
    )

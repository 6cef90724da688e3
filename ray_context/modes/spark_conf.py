"""The Spark settings that every cluster mode derives from the context's arguments."""

from __future__ import annotations

import math
from collections.abc import Mapping

from ray_context.arguments import positive_int
from ray_context.runtime import memory
from ray_context.runtime.memory import MIB, NodeMemory
from ray_context.settings import DEFAULT_CORES, Settings


def from_settings(settings: Settings) -> dict[str, str]:
    """Returns the settings for the context's sizes, overridden by the user's own `conf`.

    The memory overhead is computed last, so that it follows any sizes in the user's `conf`.
    """
    cluster = settings.cluster
    conf = {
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
    return {**conf, **overhead(conf, settings)}


def overhead(conf: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """Returns the setting that makes room for Ray in each container, unless `conf` has it."""
    for_ray = node_memory(conf, settings).total
    if memory.OVERHEAD in conf:
        return {}
    for_ray = max(for_ray, memory.left_for_ray(conf))  # if the user's factor gives more
    total = memory.jvm_overhead(memory.executor_heap(conf)) + for_ray
    return {memory.OVERHEAD: f"{math.ceil(total / MIB)}m"}


def node_memory(conf: Mapping[str, str], settings: Settings) -> NodeMemory:
    """Returns Ray's memory in an executor that will be requested with these Spark settings."""
    cores = positive_int("spark.executor.cores", conf.get("spark.executor.cores", "1"))
    has_overhead = memory.OVERHEAD in conf
    return NodeMemory.of(
        memory.executor_heap(conf),
        settings.node_cores or cores,
        total=memory.left_for_ray(conf) if has_overhead else settings.cluster.ray_memory,
        store=settings.ray.node_options.get("object_store_memory"),
        is_fixed_by_spark=has_overhead,
    )

"""Sizes and checks the containers that Spark will ask YARN for."""

from __future__ import annotations

from collections.abc import Mapping

from ray_context.arguments import positive_int
from ray_context.errors import ResourceError
from ray_context.modes import spark_conf
from ray_context.runtime import memory
from ray_context.runtime.memory import MIB, NodeMemory
from ray_context.settings import Settings

# For each role, the arguments that set its memory and its cores.
_ARGUMENTS = {
    "executor": ("memory= or extra_executor_memory_for_ray=", "cores="),
    "driver": ('driver_memory= or conf={"spark.driver.memoryOverhead": ...}', "driver_cores="),
}


def driver_overhead(conf: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """Returns the driver's overhead, with a worker's memory for the script and for Ray's head."""
    heap = memory.spark_size(conf, "spark.driver.memory") or 0
    head = NodeMemory.of(heap, 2, total=None, store=spark_conf.node_memory(conf, settings).store)
    return {"spark.driver.memoryOverhead": f"{(memory.jvm_overhead(heap) + head.total) // MIB}m"}


def check_fit(conf: Mapping[str, str], max_mib: int, max_cores: int) -> None:
    """Raises ResourceError if a container would be larger than YARN's largest.

    Spark would notice too much memory only after the uploads, and too many cores not at all.
    """
    is_client = conf["spark.submit.deployMode"] == "client"
    for role in ("executor",) if is_client else ("executor", "driver"):
        heap, overhead = (
            (memory.spark_size(conf, f"spark.{role}.{name}") or 0) // MIB
            for name in ("memory", "memoryOverhead")
        )
        cores = positive_int(f"spark.{role}.cores", conf[f"spark.{role}.cores"])
        memory_arguments, cores_argument = _ARGUMENTS[role]
        if heap + overhead > max_mib:
            raise ResourceError(
                f"The {role}'s container needs {heap + overhead} MiB ({heap} for Spark's heap, "
                f"{overhead} beside it, most of that for Ray), and YARN's largest has {max_mib} "
                f"(yarn.scheduler.maximum-allocation-mb). Lower {memory_arguments}."
            )
        if cores > max_cores:
            raise ResourceError(
                f"The {role}'s container needs {cores} cores, and YARN's largest has {max_cores} "
                f"(yarn.scheduler.maximum-allocation-vcores). Lower {cores_argument}."
            )

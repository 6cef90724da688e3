"""Divides the cluster's cores and GPUs among workers, or explains why they cannot fit."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ray_context.arguments import positive_int
from ray_context.errors import ResourceError


@dataclass(frozen=True)
class WorkerShape:
    """The number of workers in a group, and the resources of each."""

    nodes: int
    workers: int  # on all nodes together
    cores: int  # of each worker
    gpus: int = 0  # of each worker
    min_workers: int | None = None  # if set, a group may have as few workers as this

    @property
    def required_workers(self) -> int:
        """The smallest number of workers with which the group may start."""
        return self.min_workers or self.workers


def shape_workers(
    workers_per_node: int,
    *,
    nodes: int,
    node_cores: int,
    node_cpus: Sequence[int],
    spark_cpus: int = 0,
    workers: int | None = None,
    min_workers: int | None = None,
) -> WorkerShape:
    """Splits `nodes` x `node_cores` among workers. Raises ResourceError if they can never fit.

    `node_cpus` has the CPUs that each of Ray's nodes really has. Spark's executors hold
    `spark_cpus` of them permanently, and the workers share the rest. `workers` is the total, and
    overrides `workers_per_node`.
    """
    workers_per_node = positive_int("workers_per_node", workers_per_node)
    if workers is not None:
        if (min_workers or workers) > nodes * node_cores:
            raise ResourceError(
                f"{min_workers or workers} workers need a core each, and the context has {nodes} "
                f"node(s) of {node_cores}. Ask for fewer workers, or start a larger context."
            )
        workers_per_node = min(math.ceil(workers / nodes), node_cores)
    workers = min(workers or nodes * workers_per_node, nodes * workers_per_node)
    required = min_workers or workers
    if required > workers:
        raise ResourceError(
            f"min_workers is {min_workers}, and the context makes only {workers} worker(s). Lower "
            "it, or raise num_workers or workers_per_node."
        )
    if workers_per_node > node_cores:
        raise ResourceError(
            f"workers_per_node={workers_per_node} needs {workers_per_node} cores on each node, and "
            f"the context has {node_cores}. Ask for fewer workers, or start the context with "
            f"cores={workers_per_node}."
        )
    if spark_cpus:
        free = sum(node_cpus) - spark_cpus
        if free < required:
            raise ResourceError(
                f"{workers} worker(s) need at least {workers} CPU(s), and {max(free, 0)} of Ray's "
                f"{sum(node_cpus)} are free: raydp's executors hold {spark_cpus}. Start Spark with "
                "OrcaContext.get_spark_session(), or pass raydp.init_spark "
                "configs={'spark.ray.raydp_spark_executor.actor.resource.cpu': '0'}."
            )
        node_cores = min(node_cores, free // nodes)
    cores = max(1, node_cores // workers_per_node)
    if sum(cpus // cores for cpus in node_cpus) < required:
        raise ResourceError(
            f"{required} worker(s) of {cores} core(s) need {required * cores} CPUs, and Ray's "
            f"nodes have {' + '.join(map(str, node_cpus)) or 0}. Lower cores or num_nodes, or "
            "leave them out to use what the cluster has."
        )
    return WorkerShape(nodes, workers, cores, min_workers=min_workers)


def with_gpus(shape: WorkerShape, gpus: int, nodes: Sequence[Mapping[str, float]]) -> WorkerShape:
    """Returns `shape` with `gpus` for each worker. Raises ResourceError if they can never fit.

    `nodes` has Ray's resources on each node.
    """
    node_gpus = [int(node.get("GPU", 0)) for node in nodes if node.get("CPU")]
    if not any(node_gpus):
        raise ResourceError(
            "use_gpu=True needs a GPU, and Ray has none. On a cluster, give Spark's executors "
            "GPUs with conf={'spark.executor.resource.gpu.amount': ...} and a discovery "
            "script, or start Ray's nodes with --num-gpus. To train on CPUs, leave use_gpu out."
        )
    capacity = sum(min(n.get("GPU", 0) // gpus, n.get("CPU", 0) // shape.cores) for n in nodes)
    if capacity < shape.required_workers:
        raise ResourceError(
            f"{shape.required_workers} worker(s) need {gpus} GPU(s) and {shape.cores} core(s) "
            f"each, and Ray's nodes have {' + '.join(map(str, node_gpus))} GPU(s). Set "
            "workers_per_node to the number of GPUs on one node, or num_workers to the number on "
            "all nodes."
        )
    return replace(shape, gpus=gpus)


def machine_cores() -> int:
    """Returns the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1

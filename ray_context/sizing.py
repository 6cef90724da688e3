"""Where cores become workers."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral

from ray_context.errors import ContextError, ResourceError

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


@dataclass(frozen=True)
class WorkerShape:
    nodes: int
    workers: int  # on all nodes together
    cores: int  # of each worker
    gpus: int = 0  # of each worker
    fewest: int | None = None  # workers that will do, where not all can be had


def shape_workers(
    workers_per_node: int,
    *,
    nodes: int,
    node_cores: int,
    cpus: Sequence[int],
    held: int = 0,
    workers: int | None = None,
    fewest: int | None = None,
) -> WorkerShape:
    """Splits `nodes` x `node_cores` among workers, or says why they can never be placed.

    `cpus` is what each node really has. Spark's executors hold `held` of those for good, and the
    workers share the rest. `workers` overrides `workers_per_node`.
    """
    workers_per_node = positive("workers_per_node", workers_per_node)
    if workers is not None:
        if (fewest or workers) > nodes * node_cores:
            raise ResourceError(
                f"{fewest or workers} workers need a core each, and the context has {nodes} "
                f"node(s) of {node_cores}. Ask for fewer workers, or start a larger context."
            )
        workers_per_node = min(-(-workers // nodes), node_cores)
    workers = min(workers or nodes * workers_per_node, nodes * workers_per_node)
    if (fewest or 0) > workers:
        raise ResourceError(
            f"min_workers is {fewest}, and the context makes only {workers} worker(s). Lower it, "
            "or raise num_workers or workers_per_node."
        )
    if workers_per_node > node_cores:
        raise ResourceError(
            f"workers_per_node={workers_per_node} needs {workers_per_node} cores on each node, and "
            f"the context has {node_cores}. Ask for fewer workers, or start the context with "
            f"cores={workers_per_node}."
        )
    if held:
        free = sum(cpus) - held
        if free < (fewest or workers):
            raise ResourceError(
                f"{workers} worker(s) need at least {workers} CPU(s), and {max(free, 0)} of Ray's "
                f"{sum(cpus)} are free: raydp's executors hold {held}. Start Spark with "
                "OrcaContext.get_spark_session(), or pass raydp.init_spark "
                "configs={'spark.ray.raydp_spark_executor.actor.resource.cpu': '0'}."
            )
        node_cores = min(node_cores, free // nodes)
    cores = max(1, node_cores // workers_per_node)
    if sum(have // cores for have in cpus) < (fewest or workers):
        workers = fewest or workers
        raise ResourceError(
            f"{workers} worker(s) of {cores} core(s) need {workers * cores} CPUs, and Ray's nodes "
            f"have {' + '.join(map(str, cpus)) or 0}. Lower cores or num_nodes, or leave them out "
            "to use what the cluster has."
        )
    return WorkerShape(nodes, workers, cores, fewest=fewest)


def with_gpus(shape: WorkerShape, gpus: int, nodes: Sequence[Mapping[str, float]]) -> WorkerShape:
    """Gives each worker so many GPUs, or says why not. `nodes` are Ray's resources on each."""
    have = [int(node.get("GPU", 0)) for node in nodes if node.get("CPU")]
    if not any(have):
        raise ResourceError(
            "use_gpu=True needs a GPU, and Ray has none. On a cluster, give Spark's executors "
            "theirs with conf={'spark.executor.resource.gpu.amount': ...} and a discovery script, "
            "or start Ray's nodes with --num-gpus. To train on CPUs, leave use_gpu out."
        )
    room = (min(n.get("GPU", 0) // gpus, n.get("CPU", 0) // shape.cores) for n in nodes)
    if sum(room) < (workers := shape.fewest or shape.workers):
        raise ResourceError(
            f"{workers} worker(s) need {gpus} GPU(s) and {shape.cores} core(s) each, and Ray's "
            f"nodes have {' + '.join(map(str, have))} GPU(s). Set workers_per_node to the GPUs of "
            "one node, or num_workers to those of all."
        )
    return replace(shape, gpus=gpus)


def machine_cores() -> int:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def positive(name: str, value: object) -> int:
    """A count from the caller. Text is accepted, as command lines and Spark settings give it."""
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ContextError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value)


def size_in_bytes(name: str, value: object) -> int:
    """Reads a number of bytes, or a size such as "250m" or "2GB"."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)b?", str(value).strip().lower())
    if not found or not float(found[1]):
        raise ContextError(f'{name} must be a size such as "250m" or "2g", not {value!r}.')
    return int(float(found[1]) * _UNITS[found[2]])

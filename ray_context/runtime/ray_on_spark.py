"""Ray inside a Spark application: a head without CPUs on the driver, a node on each executor."""

from __future__ import annotations

import ipaddress
import os
import secrets
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
from pyspark import SparkContext
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from ray_context.environment import comparison
from ray_context.errors import ContextError, NodeLostError, ResourceError
from ray_context.runtime import connection, memory, node
from ray_context.runtime.connection import Connection
from ray_context.runtime.gpus import GpuClaims
from ray_context.runtime.memory import NodeMemory
from ray_context.settings import Settings
from ray_context.spark import executors, probe
from ray_context.spark.keep_alive import Pins

_PASSED_ON = ("RAY_AUTH_MODE", "RAY_USAGE_STATS_ENABLED")
_NOTICE_SECONDS = 60.0
_BRIEF_SECONDS = 10.0  # for a replacement executor, where fewer will do


@dataclass(frozen=True)
class Layout:
    nodes: int
    cores: int
    memory: NodeMemory


def plan_layout(sc: SparkContext, settings: Settings) -> Layout:
    """Ray's size, from Spark's settings. It waits for the executors."""
    conf = dict(sc.getConf().getAll())
    if memory.spark_size(conf, "spark.executor.pyspark.memory"):
        raise ContextError(
            "spark.executor.pyspark.memory limits the address space of all that a task starts, "
            f"and Ray cannot run under that. Unset it, and add its size to {memory.OVERHEAD}."
        )
    count = executors.requested_count(conf)
    if settings.nodes is not None:
        if settings.nodes > (most := executors.max_count(conf) or settings.nodes):
            raise ResourceError(
                f"{settings.nodes} Ray nodes need as many executors, and Spark's settings allow "
                f"{most}. Leave num_nodes and num_ray_nodes out, or start Spark with more."
            )
        count = settings.nodes
    found = executors.wait_for(sc, count, settings.cluster.start_timeout)
    if count is None or (executors.is_dynamic(conf) and settings.nodes is None):
        count = len(found)
    cores = settings.node_cores or min(executor.cores for executor in found)
    is_contained, asked = _is_contained(sc), settings.cluster.ray_memory
    total = memory.left_for_ray(conf) if is_contained else asked
    if total is not None and asked is not None and total < asked:
        enough = -(-(asked + memory.jvm_overhead(memory.executor_heap(conf))) // memory.MIB)
        raise ResourceError(
            f"extra_executor_memory_for_ray asks for {asked // memory.MIB} MiB, and Spark's "
            f"settings have left Ray {max(total, 0) // memory.MIB} MiB of each container. Start "
            f"Spark with {memory.OVERHEAD}={enough}m, or leave the argument out."
        )
    store = settings.ray.node_options.get("object_store_memory")
    heap = memory.executor_heap(conf)
    size = NodeMemory.of(heap, cores, total=total, store=store, is_sparks=is_contained)
    return Layout(count, cores, size)


def _is_contained(sc: SparkContext) -> bool:
    """Whether an executor is killed when it and its children outgrow its container."""
    if str(sc.master).startswith("yarn"):
        return sc._jsc.hadoopConfiguration().getBoolean("yarn.nodemanager.pmem-check-enabled", True)
    return str(sc.master).startswith("k8s:")


class ExecutorNodes:
    """One run of Ray on the executors of `sc`."""

    def __init__(self, sc: SparkContext, size: Layout, settings: Settings) -> None:
        self.sc, self._size, self._settings = sc, size, settings
        self._seconds = settings.cluster.start_timeout
        self._name = secrets.token_hex(4)
        given = settings.ray.node_flags.items()
        self._flags = {name.lstrip("-").replace("_", "-"): value for name, value in given}
        most = self._flags.pop("num-gpus", None)
        self._gpus = GpuClaims(None if most is None else int(most))
        self._env = {
            **{name: os.environ[name] for name in _PASSED_ON if name in os.environ},
            # Its own, since it travels to the executors, and a container has no home to keep one.
            "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
            "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
            **settings.ray.env,
        }

    @contextmanager
    def start(self) -> Iterator[Connection]:
        with ExitStack() as stack:
            self._pins = stack.enter_context(closing(Pins(self.sc)))
            found = executors.wait_for(self.sc, self._size.nodes, self._seconds)
            chosen = self._choose(found, set())
            # Ray reads its token once, and has no public way to read it again.
            AuthenticationTokenLoader.instance().reset_cache()
            stack.callback(AuthenticationTokenLoader.instance().reset_cache)
            options = {"object_store_memory": self._size.memory.store}
            own = replace(
                self._settings.ray,
                env=self._env,
                node_flags={},
                node_options={**options, **self._settings.ray.node_options},
            )
            head = stack.enter_context(
                connection.start_head(_address_toward(chosen), own, self._settings.libraries)
            )
            self._start(chosen)
            yield head

    def replace_lost(self, *, required: int) -> None:
        """Gives nodes to other executors in place of those that Ray has lost.

        It waits for the executors that are `needed`, and only briefly for the rest.
        """
        # A node outlives its executor by a moment, and Ray would place workers and rows there.
        deadline = time.monotonic() + _NOTICE_SECONDS
        while (
            _hosts() - {e.id for e in executors.list_live(self.sc)} and time.monotonic() < deadline
        ):
            time.sleep(0.2)
        have = _hosts() & {executor.id for executor in executors.list_live(self.sc)}
        if len(have) >= self._size.nodes:
            return
        try:
            executors.wait_for(self.sc, required, self._seconds)
        except ResourceError as error:
            raise ResourceError(f"A Ray node was lost and cannot be replaced. {error}") from None
        with suppress(ResourceError):
            executors.wait_for(self.sc, self._size.nodes, min(self._seconds, _BRIEF_SECONDS))
        try:
            self._start(self._choose(executors.list_live(self.sc), have))
        except ContextError as error:
            if len(_hosts()) < required:
                raise
            warnings.warn(f"A lost Ray node was not replaced. {error}", stacklevel=1)

    def _choose(self, found: list[executors.Executor], have: set[str]) -> dict[str, Any]:
        """The executors that are to get a node, checked, with what `probe.survey` found on each."""
        free = [executor for executor in found if executor.id not in have]
        hosts = {executor.id: executor.host for executor in free[: self._size.nodes - len(have)]}
        self._pins.add(hosts, self._seconds)
        driver = self.sc.getConf().get("spark.driver.host", "localhost")
        survey = partial(probe.survey, comparison.PACKAGES, driver)
        visits = executors.on_each(self.sc, hosts, survey, "Check the environment", self._seconds)
        if lost := hosts.keys() - visits.keys():
            raise NodeLostError(
                f"Executor(s) {sorted(lost)} ended before Ray could start there. Their logs say "
                "why; if they were only preempted, try again."
            )
        chosen = {name: visit.result for name, visit in visits.items()}
        comparison.check(
            {f"executor {n} ({hosts[n]})": own["versions"] for n, own in chosen.items()}
        )
        return chosen

    def _start(self, chosen: Mapping[str, Any]) -> None:
        if not chosen:
            return
        size = self._size
        shared = memory.shared_store(
            size.memory.store,
            [(own["ip"], own["shared"]) for own in chosen.values()],
            is_asked="object_store_memory" in self._settings.ray.node_options,
        )
        if shared is None:
            warnings.warn(
                f"The executors' /dev/shm has no room for stores of {size.memory.store >> 20} MiB, "
                "so Ray keeps them on disk. Enlarge it, or lower object_store_memory.",
                stacklevel=2,
            )
        flags = {
            "num-cpus": size.cores,
            "object-store-memory": shared or size.memory.store,
            "memory": size.memory.total - size.memory.store,
            **self._flags,
        }
        if "labels" in flags:
            raise ContextError("extra_params cannot set labels: they name each node's executor.")
        self._gpus.keep_only(_hosts())
        assigned = {e.id: e.gpus for e in executors.list_live(self.sc) if e.gpus}
        spec = node.NodeSpec(
            cluster=self._name,
            address=ray.get_runtime_context().gcs_address,
            flags=flags,
            store_on_disk=shared is None,
            env=self._env,
            seconds=self._seconds,
            gpus=self._gpus.claim(chosen, assigned),
        )
        # Longer than the task's own limit, whose error says more.
        task, seconds = partial(node.start, spec), self._seconds + 30
        for name, visit in executors.on_each(self.sc, chosen, task, "Start Ray", seconds).items():
            if visit.result is not None:
                raise ContextError(f"Ray did not start on executor {name}. {visit.result}")
        deadline = time.monotonic() + min(self._seconds, 30)
        while missing := chosen.keys() - _hosts():
            if time.monotonic() > deadline:
                raise NodeLostError(
                    f"The Ray nodes of executor(s) {sorted(missing)} started and were lost. The "
                    "executors' logs say whether their containers were killed; if so, give "
                    f"them a larger {memory.OVERHEAD}."
                )
            time.sleep(0.1)


def _hosts() -> set[str]:
    """The executors that have a live node."""
    labels = (n["Labels"] for n in ray.nodes() if n["Alive"])
    return {own[node.EXECUTOR_LABEL] for own in labels if node.EXECUTOR_LABEL in own}


def _address_toward(chosen: Mapping[str, Any]) -> str:
    """The driver's address as these executors reach it."""
    addresses = (own["ip"] for own in chosen.values())
    remote = (ip for ip in addresses if not ipaddress.ip_address(ip).is_loopback)
    return probe.address_toward(next(remote, "127.0.0.1"))

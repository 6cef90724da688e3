"""Shares the cluster's cores between the worker groups of one driver."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from ray_context import background
from ray_context.errors import ContextError, ResourceError
from ray_context.ray_nodes import node_cpus
from ray_context.runtime import liveness, termination
from ray_context.sizing import WorkerShape
from ray_context.workers import demand
from ray_context.workers.group import WorkerGroup

# How long a group outlives its tenant, for the next one: starting a framework takes seconds.
_LINGER_SECONDS = 10.0
# How long to wait for more cores where fewer will do: those of ended workers take a moment.
_BRIEF_SECONDS = 5.0
_WATCH_SECONDS = 1.0
_TURN_POLL_SECONDS = 0.05


@dataclass(eq=False)
class Lease:
    group: WorkerGroup
    key: Hashable
    tenant: object = None
    # What the tenant last recorded about the workers' contents. None when they are new to it.
    loaded_state: object = None
    busy: bool = True
    has_user_handles: bool = False  # the user holds its workers' handles, and may be calling them
    caller: threading.Thread = field(default_factory=background.calling_thread)  # who took it last


class GroupPool:
    """An idle group is a cache: it goes to the next tenant of its kind, or makes room."""

    def __init__(self) -> None:
        self._leases: list[Lease] = []
        self._queue: list[object] = []  # a ticket for each caller that is waiting for a group
        self._lock = threading.RLock()
        self._watched: str | None = None  # Ray's address, while a thread watches it

    @property
    def num_workers(self) -> int:
        """The number of workers in all groups, busy or idle."""
        return sum(len(lease.group.slots) for lease in list(self._leases))

    @contextmanager
    def lease(
        self,
        tenant: object,
        shape: WorkerShape,
        kind: Hashable,
        *,
        wait: float,
        runtime_env: dict[str, Any],
    ) -> Iterator[Lease]:
        """Gives a group for one call.

        If calls on other threads are using the cores, it waits for them, in order of arrival. Each
        of those ends or fails by its own timeout. For cores that anything else holds, it waits at
        most `wait` seconds.
        """
        key = (shape.cores, shape.gpus, kind)
        with self._turn() as pause:
            while (lease := self._take_idle(tenant, key, shape)) is None and self._must_wait(shape):
                pause()
            if lease is None:
                group = WorkerGroup(self._place(shape, wait), shape.cores, runtime_env)
                self.release(tenant)  # a smaller group of its own would be taken again
                lease = Lease(group, key, tenant)
                with self._lock:
                    self._leases.append(lease)
                    self._watch()
        try:
            yield lease
        finally:
            lease.busy = False
            if lease.group.closed:
                self._drop(lease)

    def drop_lost(self, tenant: object) -> bool:
        """Ends the tenant's idle workers if one of them is dead or frozen, and says whether."""
        with self._lock:
            own = [x for x in self._leases if x.tenant is tenant and not x.busy]
            for lease in (lost := [x for x in own if not x.group.is_alive()]):
                self._drop(lease)
            return bool(lost)

    def release(self, tenant: object) -> None:
        """Ends the tenant's idle workers."""
        with self._lock:
            for lease in [x for x in self._leases if x.tenant is tenant and not x.busy]:
                self._drop(lease)

    def release_soon(self, tenant: object) -> None:
        timer = threading.Timer(_LINGER_SECONDS, self.release, (tenant,))
        timer.daemon = True
        timer.start()

    def drop_idle(self) -> None:
        with self._lock:
            for lease in [x for x in self._leases if not x.busy]:
                self._drop(lease)

    def close(self) -> None:
        with self._lock:
            self._queue.clear()
            for lease in list(self._leases):
                self._drop(lease)

    @contextmanager
    def _turn(self) -> Iterator[Callable[[], None]]:
        """Waits for the callers that came earlier. Gives a function that pauses a further wait."""
        ticket, caller = object(), background.calling_thread()

        def pause() -> None:
            time.sleep(_TURN_POLL_SECONDS)
            background.raise_if_cancelled()
            termination.check()
            if ticket not in self._queue:
                raise ContextError(
                    "Ray was stopped while this call waited for another thread's workers. Let "
                    "every thread finish before calling stop_orca_context()."
                )

        with self._lock:
            self._queue.append(ticket)
            # A call from inside another, as from a callback, would wait for those who wait for it.
            is_nested = any(x.caller is caller and x.group.is_working for x in self._leases)
        try:
            while not is_nested and self._queue[:1] != [ticket]:
                pause()
            yield pause
        finally:
            with self._lock, suppress(ValueError):
                self._queue.remove(ticket)

    def _others_are_working(self) -> bool:
        """Whether a call on another thread is using a group, and will end or time out."""
        caller = background.calling_thread()
        return any(x.caller is not caller and x.group.is_working for x in list(self._leases))

    def _must_wait(self, shape: WorkerShape) -> bool:
        """Whether other threads' calls leave too few cores, even once idle groups are ended."""
        if not self._others_are_working():
            return False
        idle = sum(p.cores for x in list(self._leases) if not x.busy for p in x.group.slots)
        return _free_cpus() + idle < shape.required_workers * shape.cores

    def _watch(self) -> None:
        if self._watched is None:
            threading.Thread(target=self._yield_to_others, daemon=True).start()
        self._watched = ray.get_runtime_context().gcs_address

    def _yield_to_others(self) -> None:
        """Ray's tasks would otherwise wait for ever for the cores of an idle estimator."""
        wanted: list[Lease] = []
        while True:
            time.sleep(_WATCH_SECONDS)
            with self._lock:
                if not self._leases:
                    self._watched = None
                    return
                idle = [x for x in self._leases if not (x.busy or x.has_user_handles)]
                address = str(self._watched)
            with suppress(Exception):  # Ray may be stopping
                liveness.check()
                idle = idle if idle and demand.is_waiting(address) else []
                with self._lock:  # twice in a row, since the report lags behind our own requests
                    for lease in [x for x in idle if x in wanted and not x.busy][:1]:
                        self._drop(lease)
                wanted = idle

    def _drop(self, lease: Lease) -> None:
        with self._lock:
            if lease in self._leases:
                self._leases.remove(lease)
            lease.group.close()

    def _take_idle(self, tenant: object, key: Hashable, shape: WorkerShape) -> Lease | None:
        with self._lock:
            idle = [x for x in self._leases if x.key == key and not x.busy]
            idle = [x for x in idle if _will_do(len(x.group.slots), shape)]
            for lease in sorted(idle, key=lambda x: (-len(x.group.slots), x.tenant is not tenant)):
                own = lease.tenant is tenant
                if not (lease.group.is_alive() if own else lease.group.code_is_current()):
                    self._drop(lease)
                    continue
                if not own:
                    lease.tenant, lease.loaded_state, lease.has_user_handles = tenant, None, False
                lease.busy, lease.caller = True, background.calling_thread()
                return lease
        return None

    def _place(self, shape: WorkerShape, wait: float) -> PlacementGroup:
        """As many workers as can be had, down to the fewest that will do."""
        fewest = shape.required_workers
        workers = min(shape.workers, sum(cpus // shape.cores for cpus in node_cpus()))
        while workers > fewest:
            with suppress(ResourceError):
                return self._place_all(replace(shape, workers=workers), _BRIEF_SECONDS)
            workers = min(workers - 1, _free_cpus() // shape.cores)
        return self._place_all(replace(shape, workers=fewest), wait, takes_turns=True)

    def _place_all(
        self, shape: WorkerShape, wait: float, *, takes_turns: bool = False
    ) -> PlacementGroup:
        """With `takes_turns`, the `wait` begins only when the calls on other threads have ended."""
        bundles = [{"CPU": float(shape.cores), "GPU": float(shape.gpus)}] * shape.workers
        placement = ray.util.placement_group(bundles, "PACK" if shape.nodes == 1 else "SPREAD")
        deadline = time.monotonic() + wait
        try:
            while not placement.wait(0.5):
                background.raise_if_cancelled()
                termination.check()
                if takes_turns and self._others_are_working():
                    deadline = time.monotonic() + wait
                elif time.monotonic() > deadline:
                    raise ResourceError(_shortage(shape, wait))
                self.drop_idle()
        except BaseException:
            if ray.is_initialized():  # or this would start a new Ray
                ray.util.remove_placement_group(placement)
            raise
        return placement


def _will_do(workers: int, shape: WorkerShape) -> bool:
    if shape.required_workers <= workers < shape.workers:
        return _free_cpus() < shape.cores
    return workers == shape.workers


def _free_cpus() -> int:
    return int(ray.available_resources().get("CPU", 0))


def _shortage(shape: WorkerShape, wait: float) -> str:
    free_gpus = ray.available_resources().get("GPU", 0)
    if free_gpus < shape.workers * shape.gpus:
        return (
            f"{shape.workers} worker(s) need {shape.workers * shape.gpus} GPU(s), and after "
            f"{wait:g} s only {free_gpus:g} are free. Free the others or ask for fewer workers."
        )
    free, total = ray.available_resources().get("CPU", 0), ray.cluster_resources().get("CPU", 0)
    return (
        f"{shape.workers} worker(s) of {shape.cores} core(s) need {shape.workers * shape.cores} "
        f"CPUs, and after {wait:g} s only {free:g} of Ray's {total:g} are free. Free the others or "
        "ask for fewer cores. If raydp's executors hold them, start Spark with "
        "OrcaContext.get_spark_session(), or pass raydp.init_spark "
        "configs={'spark.ray.raydp_spark_executor.actor.resource.cpu': '0'}."
    )

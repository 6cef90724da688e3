"""A trial's workers: its own process, or a group inside its placement group."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import ray
from ray.tune import PlacementGroupFactory

from learn.errors import ArgumentError
from orca.learn._workers import WorkerManager
from ray_context import ray_nodes
from ray_context.sizing import WorkerShape
from ray_context.workers.call import OnMessage
from ray_context.workers.group import START_SECONDS, WorkerGroup
from ray_context.workers.pool import Lease
from ray_context.workers.worker import LOOPBACK, Worker, WorkerSlot


class Quarters:
    """One process's workers. They serve each trial that Tune gives that process."""

    def __init__(self, resources: PlacementGroupFactory, runtime_env: dict[str, Any]) -> None:
        bundles, self._is_own = resources.bundles, not resources.head_bundle_is_empty
        if len(bundles) > 1 and (self._is_own or any(own != bundles[0] for own in bundles)):
            raise ArgumentError(
                "A trial takes one bundle, or an empty one and then an equal one for each worker. "
                "Pass as_trainable workers_per_trial= and resources_per_trial= instead."
            )
        cores, gpus = max(1, int(bundles[0].get("CPU", 0))), math.ceil(bundles[0].get("GPU", 0))
        self.shape = WorkerShape(1, len(bundles), cores, gpus)
        self._runtime_env = runtime_env
        self._group: Any = None

    def group(self) -> WorkerGroup:
        if self._group is None or self._group.closed:
            if self._is_own:
                self._group = _OwnProcess(self.shape)
            else:
                placement, cores = ray.util.get_current_placement_group(), self.shape.cores
                assert placement is not None
                self._group = WorkerGroup(placement, cores, self._runtime_env, borrowed=True)
        return self._group

    def drop_lost(self) -> bool:
        is_idle = isinstance(self._group, WorkerGroup) and not self._group.closed
        if is_lost := is_idle and not self._group.is_alive():
            self.close()
        return is_lost

    @property
    def is_stuck(self) -> bool:
        """A group watches its own workers. Nothing but another thread can watch this process."""
        return isinstance(self._group, _OwnProcess) and time.monotonic() > self._group.deadline

    def close(self) -> None:
        if self._group is not None:
            self._group.close()


class TrialWorkerManager(WorkerManager):
    """Has no RayContext, since a trial is not the driver."""

    def __init__(self, quarters: Quarters, *args: Any) -> None:
        super().__init__(*args)
        self._quarters = quarters

    def shape(self) -> WorkerShape:
        return self._quarters.shape

    def was_lost(self) -> bool:
        return self._quarters.drop_lost()

    def await_nodes(self, shape: WorkerShape) -> None:
        ray_nodes.wait_for_failure_detection()

    def _lease(self, shape: WorkerShape) -> AbstractContextManager[Lease]:
        return nullcontext(Lease(self._quarters.group(), None))


class _OwnProcess(Worker):
    """A group of one, whose calls run in the caller's thread."""

    closed = False

    def __init__(self, shape: WorkerShape) -> None:
        super().__init__()
        ranks = {"rank": 0, "size": 1, "local_rank": 0, "local_size": 1, "node_rank": 0}
        self.assign(WorkerSlot(**ranks, cores=shape.cores, gpus=shape.gpus, ip=LOOPBACK))
        self.slots = [self.slot]
        self.deadline = self._timeout = math.inf
        self._on_message: OnMessage | None = None

    def run(
        self,
        function: Callable[..., Any],
        *args: Any,
        on_message: OnMessage | None = None,
        timeout: float = START_SECONDS,
        echo: bool = True,
    ) -> list[Any]:
        self._on_message, self._timeout = on_message, timeout
        self.deadline = time.monotonic() + timeout
        try:
            return [function(self, *args)]
        finally:
            self._on_message, self.deadline = None, math.inf

    def send(self, message: Any) -> None:
        if self._on_message is not None:
            self.deadline = math.inf  # it may wait for Tune
            self._on_message(0, message)
            self.deadline = time.monotonic() + self._timeout

    def close(self) -> None:
        """The runner is closed when the next is built, or goes with the process."""

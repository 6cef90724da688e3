"""Provides a trial's workers: its own process, or a group of actors in its placement group."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import ray
from ray.tune import PlacementGroupFactory

from learn.errors import ArgumentError
from orca.learn._workers import WorkerManager, WorkerSettings
from ray_context import ray_nodes
from ray_context.sizing import WorkerShape
from ray_context.workers.call import OnMessage
from ray_context.workers.group import START_SECONDS, WorkerGroup
from ray_context.workers.pool import Lease
from ray_context.workers.worker import LOOPBACK, Worker, WorkerSlot


class TrialWorkerManager(WorkerManager):
    """Provides workers from a trial's placement group, because a trial has no RayContext.

    The same workers serve every trial that Tune runs in this process.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        resources: PlacementGroupFactory,
        runtime_env: dict[str, Any],
    ) -> None:
        super().__init__(settings)
        bundles, self._in_process = resources.bundles, not resources.head_bundle_is_empty
        are_equal = all(bundle == bundles[0] for bundle in bundles)
        if len(bundles) > 1 and (self._in_process or not are_equal):
            raise ArgumentError(
                "The trial's placement group has bundles that orca cannot divide among workers. "
                "Leave out tune.with_resources, and pass workers_per_trial= and "
                "resources_per_trial= to as_trainable."
            )
        cores, gpus = max(1, int(bundles[0].get("CPU", 0))), math.ceil(bundles[0].get("GPU", 0))
        self._shape = WorkerShape(1, len(bundles), cores, gpus)
        self._runtime_env = runtime_env
        self._group: Any = None  # A WorkerGroup or an _InProcessGroup, once one is needed.

    @property
    def is_stuck(self) -> bool:
        """Whether a call in this process has made no progress within its timeout.

        A WorkerGroup detects that by itself. An in-process call can only be watched from another
        thread.
        """
        return isinstance(self._group, _InProcessGroup) and time.monotonic() > self._group.deadline

    def shape(self) -> WorkerShape:
        return self._shape

    def drop_lost(self) -> bool:
        is_open = isinstance(self._group, WorkerGroup) and not self._group.closed
        if is_lost := is_open and not self._group.is_alive():
            self.release()
        return is_lost

    def await_nodes(self, shape: WorkerShape) -> None:
        ray_nodes.wait_for_failure_detection()

    def lease(self, shape: WorkerShape, kind: Hashable) -> AbstractContextManager[Lease]:
        if self._group is None or self._group.closed:
            self._group = self._start_group()
        return nullcontext(Lease(self._group, None))

    def release(self) -> None:
        if self._group is not None:
            self._group.close()

    def _start_group(self) -> WorkerGroup | _InProcessGroup:
        if self._in_process:
            return _InProcessGroup(self._shape)
        placement_group = ray.util.get_current_placement_group()
        assert placement_group is not None
        return WorkerGroup(placement_group, self._shape.cores, self._runtime_env, borrowed=True)


class _InProcessGroup(Worker):
    """Acts as a WorkerGroup of one worker, and as that worker. Calls run on the caller's thread."""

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
            self.deadline = math.inf  # The handler blocks while Tune pauses the trial.
            self._on_message(0, message)
            self.deadline = time.monotonic() + self._timeout

    def close(self) -> None:
        """Does nothing. The runner is closed when the next one is built, or with the process."""

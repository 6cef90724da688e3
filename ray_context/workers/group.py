"""A group of ranked Ray actors in one placement group, which start and stop together."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ray_context import background
from ray_context.errors import WorkerLostError
from ray_context.workers.actor import WorkerActor
from ray_context.workers.call import Call, OnMessage
from ray_context.workers.exit_reason import ProcessInfo
from ray_context.workers.worker import LOOPBACK, WorkerSlot

START_SECONDS = 300.0
_PING_SECONDS = 10.0


class WorkerGroup:
    """Starts one worker in each bundle of a placement group that is ready.

    `close` removes the placement group too, unless it is `borrowed`.
    """

    def __init__(
        self,
        placement: PlacementGroup,
        cores: int,
        runtime_env: dict[str, Any],
        *,
        borrowed: bool = False,
    ) -> None:
        self._placement: PlacementGroup | None = placement
        self._borrowed = borrowed
        self._actors: list[Any] = []
        self._processes: list[ProcessInfo] = []
        self._call: Call | None = None
        self.slots: list[WorkerSlot] = []
        try:
            self._start(placement, cores, runtime_env)
        except BaseException:
            self.close()
            raise

    def _start(self, placement: PlacementGroup, cores: int, runtime_env: dict[str, Any]) -> None:
        actor_class = ray.remote(WorkerActor)
        for bundle, resources in enumerate(placement.bundle_specs):
            in_bundle = actor_class.options(
                num_cpus=cores,
                num_gpus=resources.get("GPU", 0),
                runtime_env=runtime_env or None,
                scheduling_strategy=PlacementGroupSchedulingStrategy(placement, bundle),
            )
            self._actors.append(in_bundle.remote())
        refs = [actor.process_info.remote() for actor in self._actors]
        try:
            processes = _get_cancellably(refs, time.monotonic() + START_SECONDS)
        except RayError as error:
            raise WorkerLostError(f"The workers did not start: {error}") from error
        nodes = [(process.ip, process.node) for process in processes]
        # Sort the workers by node, so that the ranks on each node are consecutive.
        order = sorted(range(len(nodes)), key=nodes.__getitem__)
        self._actors = [self._actors[bundle] for bundle in order]
        self._processes = [processes[bundle] for bundle in order]
        gpus = int(placement.bundle_specs[0].get("GPU", 0))
        self.slots = _assign_slots([nodes[bundle] for bundle in order], cores, gpus)
        for actor, slot in zip(self._actors, self.slots, strict=True):
            actor.assign.remote(slot)

    @property
    def closed(self) -> bool:
        return self._placement is None

    @property
    def is_in_call(self) -> bool:
        """Whether a call is under way and has not timed out."""
        return (call := self._call) is not None and time.monotonic() < call.deadline

    @property
    def remote_workers(self) -> list[RemoteWorker]:
        return [RemoteWorker(actor) for actor in self._actors]

    def run(
        self,
        function: Callable[..., Any],
        *args: Any,
        on_message: OnMessage | None = None,
        timeout: float = START_SECONDS,
        echo: bool = True,
    ) -> list[Any]:
        """Calls `function(worker, *args)` on every worker, and returns the results in rank order.

        What the function passes to `worker.send` goes to `on_message(rank, message)`. With `echo`,
        the driver prints the workers' output.

        The call fails at the first error, when a worker is frozen, or when no worker has sent
        anything for `timeout` seconds. If a worker is then dead or stuck, the group is closed,
        because that is the only way to free the peers that wait for it in a collective.
        """
        call = None
        try:
            call = self._call = Call(
                self._actors,
                self._processes,
                function,
                args,
                on_message=on_message,
                timeout=timeout,
                echo=echo,
            )
            return call.result()
        finally:
            self._call = None
            if call is None or not call.all_finished:
                self.close()

    def is_alive(self) -> bool:
        """Returns whether every worker answers."""
        return self._is_true_on_all("process_info")

    def code_is_current(self) -> bool:
        """Returns whether every worker answers, and none has imported a file that changed since."""
        return self._is_true_on_all("code_is_current")

    def _is_true_on_all(self, method: str) -> bool:
        refs = [getattr(actor, method).remote() for actor in self._actors]
        try:
            return not self.closed and all(ray.get(refs, timeout=_PING_SECONDS))
        except RayError:
            return False

    def close(self) -> None:
        """Kills the workers, with any call that they are in."""
        placement, self._placement = self._placement, None
        actors, self._actors = self._actors, []
        # Without a connection, these calls would start a new Ray.
        if placement is not None and ray.is_initialized():
            with contextlib.suppress(Exception):  # the handles may be from an earlier Ray
                for actor in actors:
                    ray.kill(actor)
                if not self._borrowed:
                    ray.util.remove_placement_group(placement)


@dataclass(frozen=True)
class RemoteWorker:
    """Acts like an actor handle of a worker's `instance`: `worker.method.remote(...)`."""

    _actor: Any

    def __getattr__(self, method: str) -> SimpleNamespace:
        if method.startswith("_"):
            raise AttributeError(method)
        return SimpleNamespace(remote=partial(self._actor.invoke.remote, method))


def _get_cancellably(refs: list[Any], deadline: float) -> list[Any]:
    """Calls `ray.get` with a deadline, in short steps so that the wait can be cancelled."""
    while True:
        try:
            return ray.get(refs, timeout=0.25)
        except GetTimeoutError:
            background.raise_if_cancelled()
            if time.monotonic() > deadline:
                raise


def _assign_slots(nodes: list[tuple[str, str]], cores: int, gpus: int) -> list[WorkerSlot]:
    """Returns the slots of workers on these nodes, a sorted list with an (ip, node id) for each."""
    sizes = Counter(nodes)
    return [
        WorkerSlot(
            rank=rank,
            size=len(nodes),
            local_rank=rank - nodes.index(node),
            local_size=sizes[node],
            node_rank=list(sizes).index(node),
            cores=cores,
            ip=node[0] if len(sizes) > 1 else LOOPBACK,
            gpus=gpus,
        )
        for rank, node in enumerate(nodes)
    ]

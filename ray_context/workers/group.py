"""Ranked Ray actors in one placement group, which live and die together."""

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
from ray_context.workers.actor import Host
from ray_context.workers.call import Call, OnMessage
from ray_context.workers.exit_reason import Identity
from ray_context.workers.worker import LOOPBACK, WorkerSlot

START_SECONDS = 300.0
_PING_SECONDS = 10.0


class WorkerGroup:
    """One worker in each bundle of a placement group that is ready.

    It takes the placement group over, unless that is `borrowed`.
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
        self._identities: list[Identity] = []
        self._call: Call | None = None
        self.slots: list[WorkerSlot] = []
        try:
            self._start(placement, cores, runtime_env)
        except BaseException:
            self.close()
            raise

    def _start(self, placement: PlacementGroup, cores: int, runtime_env: dict[str, Any]) -> None:
        actor_class = ray.remote(Host)
        for bundle, resources in enumerate(placement.bundle_specs):
            placed = actor_class.options(
                num_cpus=cores,
                num_gpus=resources.get("GPU", 0),
                runtime_env=runtime_env or None,
                scheduling_strategy=PlacementGroupSchedulingStrategy(placement, bundle),
            )
            self._actors.append(placed.remote())
        asked = [actor.identity.remote() for actor in self._actors]
        try:
            known = _awaited(asked, time.monotonic() + START_SECONDS)
        except RayError as error:
            raise WorkerLostError(f"The workers did not start: {error}") from error
        nodes = [(identity.ip, identity.node) for identity in known]
        order = sorted(range(len(nodes)), key=nodes.__getitem__)
        self._actors = [self._actors[bundle] for bundle in order]
        self._identities = [known[bundle] for bundle in order]
        gpus = int(placement.bundle_specs[0].get("GPU", 0))
        self.slots = _places([nodes[bundle] for bundle in order], cores, gpus)
        for actor, slot in zip(self._actors, self.slots, strict=True):
            actor.assign.remote(slot)

    @property
    def closed(self) -> bool:
        return self._placement is None

    @property
    def is_working(self) -> bool:
        """Whether a call is under way whose timeout has not run out."""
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
        """Calls `function(worker, *args)` on every worker and gives the results by rank.

        Fails on the first error, when a worker is frozen, or when no worker has sent anything for
        `timeout` seconds. The group is closed if a worker is then dead or stuck, which is what
        frees its peers.
        """
        call = None
        try:
            call = self._call = Call(
                self._actors,
                self._identities,
                function,
                args,
                on_message=on_message,
                timeout=timeout,
                echo=echo,
            )
            return call.result()
        finally:
            self._call = None
            if call is None or not call.workers_are_free:
                self.close()

    def is_alive(self) -> bool:
        return self._all_answer("identity")

    def code_is_current(self) -> bool:
        return self._all_answer("code_is_current")

    def _all_answer(self, method: str) -> bool:
        asked = [getattr(actor, method).remote() for actor in self._actors]
        try:
            return not self.closed and all(ray.get(asked, timeout=_PING_SECONDS))
        except RayError:
            return False

    def close(self) -> None:
        placement, self._placement = self._placement, None
        actors, self._actors = self._actors, []
        # Without a connection these calls would start a new Ray.
        if placement is not None and ray.is_initialized():
            with contextlib.suppress(Exception):  # handles from a cluster that has gone since
                for actor in actors:
                    ray.kill(actor)
                if not self._borrowed:
                    ray.util.remove_placement_group(placement)


@dataclass(frozen=True)
class RemoteWorker:
    """Reads like an actor handle of the hosted object: `worker.method.remote(...)`."""

    _actor: Any

    def __getattr__(self, method: str) -> SimpleNamespace:
        if method.startswith("_"):
            raise AttributeError(method)
        return SimpleNamespace(remote=partial(self._actor.invoke.remote, method))


def _awaited(asked: list[Any], deadline: float) -> list[Any]:
    while True:
        try:
            return ray.get(asked, timeout=0.25)
        except GetTimeoutError:
            background.raise_if_cancelled()
            if time.monotonic() > deadline:
                raise


def _places(nodes: list[tuple[str, str]], cores: int, gpus: int = 0) -> list[WorkerSlot]:
    """The places of workers on these (ip, node id), which are sorted."""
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

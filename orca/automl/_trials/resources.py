"""What one trial holds of the cluster, and whether the cluster has that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import ray
from ray.tune import PlacementGroupFactory

from learn.errors import ArgumentError
from orca.learn import _arguments as arguments
from orca.learn._workers import seconds_to_wait_for_cores
from ray_context.context import RayContext
from ray_context.errors import ResourceError
from ray_context.ray_nodes import node_resources


@dataclass(frozen=True)
class Demand:
    workers: int
    each: dict[str, float]  # by Ray's names

    @staticmethod
    def of(resources: Any, workers: Any, usual: Mapping[str, float] | None = None) -> Demand:
        """The workers share `resources` evenly. Of what that leaves out, each has the `usual`."""
        workers = arguments.count("workers_per_trial", workers)
        whole = {name: float(n * workers) for name, n in (usual or {"CPU": 1}).items()}
        whole |= _by_rays_names(resources)
        if not whole["CPU"]:
            raise ArgumentError("resources_per_trial must give a trial some 'cpu', not 0.")
        for name in ("CPU", "GPU"):
            amount = whole.get(name, 0)
            if amount % workers and (workers > 1 or amount > 1):
                raise ArgumentError(
                    f"resources_per_trial has {amount:g} {name}(s) for the whole trial, which "
                    f"{workers} worker(s) cannot share in whole numbers. Make it a multiple of "
                    "workers_per_trial."
                )
        return Demand(workers, {name: n / workers for name, n in whole.items() if n})

    @property
    def placement(self) -> PlacementGroupFactory:
        """A lone worker is the trial's own process. Beside several, that holds nothing."""
        head: list[dict[str, float]] = [] if self.workers == 1 else [{}]
        return PlacementGroupFactory([*head, *(dict(self.each) for _ in range(self.workers))])

    def room(self, nodes: Sequence[Mapping[str, float]]) -> int:
        """How many trials these nodes hold at once. ResourceError if none."""
        fitting = (min(node.get(k, 0) / n + 1e-9 for k, n in self.each.items()) for node in nodes)
        if trials := sum(map(int, fitting)) // self.workers:
            return trials
        have = {name: [node.get(name, 0) for node in nodes] for name in self.each}
        shown = (f"{' + '.join(f'{n:g}' for n in each)} {name}" for name, each in have.items())
        remedy = "Lower resources_per_trial or workers_per_trial, or start a larger context."
        if "GPU" in have and not any(have["GPU"]):
            remedy = "Ray has no GPU: leave 'gpu' out of resources_per_trial."
        raise ResourceError(f"{self}, and Ray's nodes have {' and '.join(shown)}. {remedy}")

    def make_room(self, context: RayContext) -> int:
        """Frees idle workers' cores, and proves that a trial can start. Gives how many fit."""
        context.cluster.wait_for_nodes()
        trials = self.room(node_resources())
        context.cluster.pool.drop_idle()
        wait = seconds_to_wait_for_cores(context)
        probe = ray.util.placement_group([self.each] * self.workers)
        try:
            if not probe.wait(wait):
                raise self.shortage(wait)
        finally:
            ray.util.remove_placement_group(probe)
        return trials

    def shortage(self, waited: float) -> ResourceError:
        free, total = ray.available_resources(), ray.cluster_resources()
        shown = (f"{free.get(name, 0):g} of {total.get(name, 0):g} {name}" for name in self.each)
        return ResourceError(
            f"{self}, and after {waited:g} s Ray has only {' and '.join(shown)} free. End what "
            "holds the rest, such as your own actors or raydp's executors, or lower "
            "resources_per_trial."
        )

    def __str__(self) -> str:
        each = " and ".join(f"{amount:g} {name}" for name, amount in self.each.items())
        return f"A trial needs {self.workers} worker(s) with {each} each"


def _by_rays_names(resources: Any) -> dict[str, float]:
    if not isinstance(resources, Mapping | None):
        raise ArgumentError(
            f"resources_per_trial takes a dict such as {{'cpu': 2}}, not {resources!r}."
        )
    given = dict(resources or {})
    if isinstance(given.get("custom_resources"), Mapping):
        given |= given.pop("custom_resources")
    for name, amount in given.items():
        if isinstance(amount, bool) or not isinstance(amount, Real) or not float(amount) >= 0:
            raise ArgumentError(
                f"resources_per_trial[{name!r}] must be a number of at least 0, not {amount!r}."
            )
    return {{"cpu": "CPU", "gpu": "GPU"}.get(k, k): float(amount) for k, amount in given.items()}

"""The resources that one trial needs, and the checks that the cluster has them."""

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
class TrialResources:
    """The number of workers in a trial, and the resources of each."""

    workers: int
    per_worker: dict[str, float]  # The keys are Ray's resource names, such as "CPU".

    @staticmethod
    def of(
        resources: Any, workers: Any, defaults: Mapping[str, float] | None = None
    ) -> TrialResources:
        """Divides `resources` among the workers. `defaults` are per worker, for omitted names."""
        workers = arguments.count("workers_per_trial", workers)
        totals = {name: float(n * workers) for name, n in (defaults or {"CPU": 1}).items()}
        totals |= _with_ray_names(resources)
        if not totals["CPU"]:
            raise ArgumentError("resources_per_trial['cpu'] must be greater than 0.")
        for name in ("CPU", "GPU"):
            amount = totals.get(name, 0)
            if amount % workers and (workers > 1 or amount > 1):
                raise ArgumentError(
                    f"resources_per_trial has {amount:g} {name}(s) for the whole trial, which "
                    f"{workers} worker(s) cannot share in whole numbers. Make it a multiple of "
                    "workers_per_trial."
                )
        return TrialResources(workers, {name: n / workers for name, n in totals.items() if n})

    @property
    def placement_group(self) -> PlacementGroupFactory:
        """The bundles to request from Tune, of which the first is for the trial's own process.

        A single worker runs in that process. With several workers, the first bundle is empty.
        """
        head: list[dict[str, float]] = [] if self.workers == 1 else [{}]
        return PlacementGroupFactory([*head, *(dict(self.per_worker) for _ in range(self.workers))])

    def max_concurrent_trials(self, nodes: Sequence[Mapping[str, float]]) -> int:
        """Returns how many trials fit on these nodes at once, and raises if none does."""
        workers_per_node = (
            min(node.get(k, 0) / n + 1e-9 for k, n in self.per_worker.items()) for node in nodes
        )
        if trials := sum(map(int, workers_per_node)) // self.workers:
            return trials
        totals = {name: [node.get(name, 0) for node in nodes] for name in self.per_worker}
        amounts = (f"{' + '.join(f'{n:g}' for n in row)} {name}" for name, row in totals.items())
        remedy = "Lower resources_per_trial or workers_per_trial, or start a larger context."
        if "GPU" in totals and not any(totals["GPU"]):
            remedy = "Ray has no GPU, so leave 'gpu' out of resources_per_trial."
        raise ResourceError(f"{self}, and Ray's nodes have {' and '.join(amounts)}. {remedy}")

    def free_and_check(self, context: RayContext) -> int:
        """Ends idle workers, checks that a trial can start, and returns how many fit at once."""
        context.cluster.wait_for_nodes()
        trials = self.max_concurrent_trials(node_resources())
        context.cluster.pool.drop_idle()
        wait = seconds_to_wait_for_cores(context)
        probe = ray.util.placement_group([self.per_worker] * self.workers)
        try:
            if not probe.wait(wait):
                raise self.shortage_error(wait)
        finally:
            ray.util.remove_placement_group(probe)
        return trials

    def shortage_error(self, waited: float) -> ResourceError:
        free, total = ray.available_resources(), ray.cluster_resources()
        amounts = (
            f"{free.get(name, 0):g} of {total.get(name, 0):g} {name}" for name in self.per_worker
        )
        return ResourceError(
            f"{self}, and after {waited:g} s Ray has only {' and '.join(amounts)} free. End what "
            "holds the rest, such as your own actors or raydp's executors, or lower "
            "resources_per_trial."
        )

    def __str__(self) -> str:
        amounts = " and ".join(f"{amount:g} {name}" for name, amount in self.per_worker.items())
        return f"A trial needs {self.workers} worker(s) with {amounts} each"


def _with_ray_names(resources: Any) -> dict[str, float]:
    if not isinstance(resources, Mapping | None):
        raise ArgumentError(
            f"resources_per_trial takes a dict such as {{'cpu': 2}}, not {resources!r}."
        )
    amounts = dict(resources or {})
    if isinstance(amounts.get("custom_resources"), Mapping):
        amounts |= amounts.pop("custom_resources")
    for name, amount in amounts.items():
        if isinstance(amount, bool) or not isinstance(amount, Real) or not float(amount) >= 0:
            raise ArgumentError(
                f"resources_per_trial[{name!r}] must be a number of at least 0, not {amount!r}."
            )
    return {{"cpu": "CPU", "gpu": "GPU"}.get(k, k): float(amount) for k, amount in amounts.items()}

"""Whether other work in the cluster is waiting for cores or GPUs, such as a Ray Dataset's tasks."""

from collections import Counter

from ray.autoscaler.v2.sdk import get_cluster_status

_ANSWER_SECONDS = 5
_HELD_BY_WORKERS = ("CPU", "GPU")


def is_waiting(address: str) -> bool:
    """What the whole cluster could never hold does not count. It asks what `ray status` asks."""
    status = get_cluster_status(address, _ANSWER_SECONDS)
    usage, waiting = status.cluster_resource_usage, status.resource_demands
    total = Counter({each.resource_name: each.total for each in usage})
    free = Counter({each.resource_name: each.total - each.used for each in usage})
    needs = [Counter(b.bundle) for d in waiting.ray_task_actor_demand for b in d.bundles_by_count]
    for group in waiting.placement_group_demand:
        bundles = (Counter(b.bundle) for b in group.bundles_by_count for _ in range(b.count))
        needs.append(sum(bundles, Counter()))
    return any(need <= total and any(need[n] > free[n] for n in _HELD_BY_WORKERS) for need in needs)

"""Divides the GPUs of each host among the Ray nodes in its executors.

Ray takes every GPU that it finds, and Spark gives each executor all that its discovery script
lists. Two executors on one host would therefore put their workers on the same GPU.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

# Stands for all the GPUs of a host on which none could be listed. Ray may still find some there.
_ALL_UNLISTED = "*"


class GpuClaims:
    """Records which executor holds each GPU, from one start of Ray until it stops."""

    def __init__(self, max_per_node: int | None = None) -> None:
        """`max_per_node` is the user's `--num-gpus`."""
        self._max_per_node = max_per_node
        self._holders: dict[str, str] = {}

    def keep_only(self, executors: Collection[str]) -> None:
        """Frees the GPUs of every executor that is not one of these."""
        self._holders = {gpu: name for gpu, name in self._holders.items() if name in executors}

    def claim(
        self, hosts: Mapping[str, Mapping[str, Any]], assigned: Mapping[str, Sequence[str]]
    ) -> dict[str, tuple[str, ...]]:
        """Returns the GPU addresses of each executor. Ray detects those of one that is left out.

        `hosts` has the result of `probe.describe_host` on each executor, and `assigned` has the
        addresses that Spark has given it. The executors take turns to claim one free GPU each.
        """
        candidates = {
            name: self._candidates(host, assigned.get(name)) for name, host in hosts.items()
        }
        claimed: dict[str, list[str]] = {name: [] for name in hosts}
        # The executors with the fewest candidates go first.
        order = sorted(candidates, key=lambda name: len(candidates[name]))
        while any(candidates.values()):
            for name in order:
                if len(claimed[name]) == self._max_per_node:
                    candidates[name].clear()
                while candidates[name]:
                    address = candidates[name].pop(0)
                    gpu = _gpu_id(hosts[name], address)
                    if gpu not in self._holders:
                        self._holders[gpu] = name
                        claimed[name].append(address)
                        break
        return {name: tuple(gpus) for name, gpus in claimed.items() if gpus != [_ALL_UNLISTED]}

    def _candidates(self, host: Mapping[str, Any], assigned: Sequence[str] | None) -> list[str]:
        if assigned:
            return list(assigned)
        if host["visible_gpus"] is not None:
            listed = (address.strip() for address in host["visible_gpus"].split(","))
            return [address for address in listed if address not in ("", "-1", "NoDevFiles")]
        if host["gpus"] or self._max_per_node is None:
            return list(host["gpus"]) or [_ALL_UNLISTED]
        return [str(index) for index in range(self._max_per_node)]  # as Ray numbers them


def _gpu_id(host: Mapping[str, Any], address: str) -> str:
    """Returns the GPU's UUID where it is known, and otherwise its address on that host.

    Containers on one host may have different IP addresses, and may each call their GPU 0.
    """
    gpu = host["gpus"].get(address, address)
    return gpu if gpu.startswith(("GPU-", "MIG-")) else f"{host['ip']} {gpu}"

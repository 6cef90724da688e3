"""Divides the GPUs of each host among the Ray nodes in its executors.

Ray takes every GPU that it finds, and Spark gives each executor all that its discovery script
lists. Two executors on one host would therefore put their workers on the same GPU.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

# Stands for all the GPUs of a host where none could be listed. Ray may still find some.
_UNLISTED = "*"


class GpuClaims:
    """Remembers which executor holds each GPU during one run of Ray."""

    def __init__(self, most: int | None = None) -> None:
        """`most` is the user's `--num-gpus` for each node."""
        self._most = most
        self._holders: dict[str, str] = {}

    def keep_only(self, executors: Collection[str]) -> None:
        """Frees the GPUs of all other executors."""
        self._holders = {gpu: name for gpu, name in self._holders.items() if name in executors}

    def claim(
        self, surveys: Mapping[str, Mapping[str, Any]], assigned: Mapping[str, Sequence[str]]
    ) -> dict[str, tuple[str, ...]]:
        """Returns the addresses of each executor's GPUs. For one that is left out, Ray looks.

        `surveys` has the result of `probe.survey` on each executor, and `assigned` has Spark's
        addresses. The executors take turns to claim one free GPU.
        """
        left = {name: self._candidates(own, assigned.get(name)) for name, own in surveys.items()}
        claimed: dict[str, list[str]] = {name: [] for name in surveys}
        order = sorted(left, key=lambda name: len(left[name]))  # those with the least choice first
        while any(left.values()):
            for name in order:
                if len(claimed[name]) == self._most:
                    left[name].clear()
                while left[name]:
                    address = left[name].pop(0)
                    gpu = _identity(surveys[name], address)
                    if gpu not in self._holders:
                        self._holders[gpu] = name
                        claimed[name].append(address)
                        break
        return {name: tuple(own) for name, own in claimed.items() if own != [_UNLISTED]}

    def _candidates(self, survey: Mapping[str, Any], assigned: Sequence[str] | None) -> list[str]:
        if assigned:
            return list(assigned)
        if survey["visible_gpus"] is not None:
            listed = (address.strip() for address in survey["visible_gpus"].split(","))
            return [address for address in listed if address not in ("", "-1", "NoDevFiles")]
        if survey["gpus"] or self._most is None:
            return list(survey["gpus"]) or [_UNLISTED]
        return [str(index) for index in range(self._most)]  # as Ray numbers them


def _identity(survey: Mapping[str, Any], address: str) -> str:
    """Returns the GPU's UUID where it is known, and otherwise its address on that host.

    Containers on one host may have different IP addresses, and may each call their GPU 0.
    """
    gpu = survey["gpus"].get(address, address)
    return gpu if gpu.startswith(("GPU-", "MIG-")) else f"{survey['ip']} {gpu}"

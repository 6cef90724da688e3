"""An actor on the driver's node, through which the driver and its trials pass things.

Tune pickles a trainable, and Ray never frees an object whose reference was pickled that way. So a
trainable holds only this actor's name, and the rows go when the actor does.
"""

import secrets
import time
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_context import object_store
from ray_context.errors import ContextError
from ray_context.workers.group import START_SECONDS


class TrialStore:
    def __init__(self, name: str, actor: Any) -> None:
        self.name, self._actor = name, actor

    @staticmethod
    def start() -> "TrialStore":
        """It lives as long as what this gives."""

        class Shelves:  # defined here, so that it is pickled whole and its process imports nothing
            def __init__(self) -> None:
                self.items: dict[Any, Any] = {}

            def put(self, key: Any, item: Any) -> None:
                self.items[key] = item

            def get(self, key: Any) -> Any:
                return self.items.get(key)

            def stamp(self, key: Any) -> None:
                self.items[key] = time.time()

        name = f"orca-trials-{secrets.token_hex(8)}"
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
        placed = ray.remote(Shelves).options(name=name, num_cpus=0, scheduling_strategy=here)
        return TrialStore(name, placed.remote())

    @staticmethod
    def find(name: str) -> "TrialStore":
        try:
            return TrialStore(name, ray.get_actor(name))
        except ValueError:
            raise ContextError(
                "The data of this trainable is gone. Call as_trainable in the running context, "
                "and keep what it gives in a variable until the search has ended."
            ) from None

    def share(self, key: str, item: Any) -> None:
        """For the driver, which owns the copy. In a list, a reference is not resolved."""
        self.put(key, [object_store.put(item)])

    def shared(self, key: str) -> Any:
        return object_store.get(self.get(key)[0])

    def put(self, key: Any, item: Any) -> None:
        ray.get(self._actor.put.remote(key, item), timeout=START_SECONDS)

    def get(self, key: Any) -> Any:
        return ray.get(self._actor.get.remote(key), timeout=START_SECONDS)

    def stamp(self, key: Any) -> None:
        """Stores the time on the driver's clock, without waiting."""
        self._actor.stamp.remote(key)

    def close(self) -> None:
        if ray.is_initialized():  # or the call would start a new Ray
            with suppress(Exception):
                ray.kill(self._actor)

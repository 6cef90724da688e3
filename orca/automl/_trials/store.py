"""A named actor on the driver's node, through which the driver and its trials exchange values.

Tune pickles the trainable, and Ray never frees an object whose reference was pickled that way. So
the trainable holds only the name of this actor, and the training rows are freed with the actor.
"""

from __future__ import annotations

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
    """A handle on the actor. The driver calls `start`, and each trial's process calls `find`."""

    def __init__(self, name: str, actor: Any) -> None:
        self.name, self._actor = name, actor

    @staticmethod
    def start() -> TrialStore:
        """Starts the actor, which lives as long as the returned handle."""

        # A local class is pickled by value, so the actor's process does not have to import orca.
        class KeyValueStore:
            def __init__(self) -> None:
                self.values: dict[Any, Any] = {}

            def put(self, key: Any, value: Any) -> None:
                self.values[key] = value

            def get(self, key: Any) -> Any:
                return self.values.get(key)

            def put_time(self, key: Any) -> None:
                self.values[key] = time.time()

        name = f"orca-trials-{secrets.token_hex(8)}"
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor = ray.remote(KeyValueStore).options(name=name, num_cpus=0, scheduling_strategy=here)
        return TrialStore(name, actor.remote())

    @staticmethod
    def find(name: str) -> TrialStore:
        try:
            return TrialStore(name, ray.get_actor(name))
        except ValueError:
            raise ContextError(
                "This trainable's data has been freed. Call as_trainable in the running context, "
                "and keep its result in a variable until the search has ended."
            ) from None

    def put_object(self, key: str, value: Any) -> None:
        """Stores a value in Ray's object store. Only the driver calls it, and owns the object."""
        # Ray would resolve a bare reference before the call, but leaves one in a list as it is.
        self._put(key, [object_store.put(value)])

    def get_object(self, key: str) -> Any:
        return object_store.get(self._get(key)[0])

    def put_error(self, trial_id: str, pickled_error: bytes) -> None:
        self._put(("error", trial_id), pickled_error)

    def get_error(self, trial_id: str) -> bytes:
        return self._get(("error", trial_id))

    def send_heartbeat(self, trial_id: str) -> None:
        """Records that the trial is alive, by the driver's clock. It does not block."""
        self._actor.put_time.remote(("heartbeat", trial_id))

    def last_heartbeat(self, trial_id: str) -> float:
        """Returns the `time.time()` of the trial's last heartbeat, or 0 if it has sent none."""
        return self._get(("heartbeat", trial_id)) or 0.0

    def close(self) -> None:
        if ray.is_initialized():  # Otherwise ray.kill would start a new Ray.
            with suppress(Exception):
                ray.kill(self._actor)

    def _put(self, key: Any, value: Any) -> None:
        ray.get(self._actor.put.remote(key, value), timeout=START_SECONDS)

    def _get(self, key: Any) -> Any:
        return ray.get(self._actor.get.remote(key), timeout=START_SECONDS)

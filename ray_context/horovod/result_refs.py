"""ObjectRefs for results that the driver does not have yet, which Ray itself cannot make."""

import asyncio
from typing import Any

import ray

# How much earlier than the others the first reference gets an error.
_HEAD_START_SECONDS = 0.1


class ResultRefs:
    """Holds `count` ObjectRefs, in `refs`, that become ready when the driver sets their outcome.

    Each is a pending call on an actor that takes no core, and that ends with its last call.
    """

    def __init__(self, count: int, runtime_env: dict[str, Any]) -> None:
        actor_class: Any = ray.remote(_OutcomeActor).options(
            num_cpus=0, max_concurrency=count + 1, runtime_env=runtime_env or None
        )
        self._actor = actor_class.remote()
        self.refs: list[ray.ObjectRef] = [self._actor.get.remote(index) for index in range(count)]

    def set_results(self, results: list[Any]) -> None:
        if ray.is_initialized():  # otherwise this call would start a new Ray
            self._actor.put.remote(results)

    def set_exception(self, error: Exception) -> None:
        """Makes `ray.get` raise `error` for every reference.

        Ray prints "Unhandled error" for each failed reference that nobody has read, and `ray.get`
        of a list reads only the one that fails first. So the first reference fails first, and the
        others are marked as read here. A failure that the user ignores is still printed, once.
        """
        if ray.is_initialized():
            for ref in self.refs[1:]:
                ref.future()  # counts as reading it, and does not wait
            self._actor.put.remote(error)


class _OutcomeActor:
    def __init__(self) -> None:
        self._outcome: list[Any] | Exception = []
        self._is_set = asyncio.Event()

    async def put(self, outcome: list[Any] | Exception) -> None:
        self._outcome = outcome
        self._is_set.set()

    async def get(self, index: int) -> Any:
        await self._is_set.wait()
        if isinstance(self._outcome, Exception):
            await asyncio.sleep(_HEAD_START_SECONDS if index else 0)
            raise self._outcome
        return self._outcome[index]

"""Object references to results that the driver has yet to get. Ray has no such thing itself."""

import asyncio
from typing import Any

import ray


class Promise:
    """`refs` are ready once it is settled. Its actor takes no core, and ends with its last use."""

    def __init__(self, count: int, runtime_env: dict[str, Any]) -> None:
        actor_class: Any = ray.remote(_Outcome).options(
            num_cpus=0, max_concurrency=count + 1, runtime_env=runtime_env or None
        )
        self._actor = actor_class.remote()
        self.refs: list[ray.ObjectRef] = [self._actor.get.remote(index) for index in range(count)]

    def settle(self, outcome: list[Any] | Exception) -> None:
        """With a value for each reference, or the error that all of them raise."""
        if ray.is_initialized():  # else this call would start a new Ray
            self._actor.put.remote(outcome)


class _Outcome:
    def __init__(self) -> None:
        self._outcome: list[Any] | Exception = []
        self._is_in = asyncio.Event()

    async def put(self, outcome: list[Any] | Exception) -> None:
        self._outcome = outcome
        self._is_in.set()

    async def get(self, index: int) -> Any:
        await self._is_in.wait()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome[index]

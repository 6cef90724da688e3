"""The workers of one attempt at a loop. They are always new, and end with it."""

from __future__ import annotations

import secrets
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import cloudpickle

from learn.own_loop.backends import HOROVOD
from learn.own_loop.contents import Contents
from learn.own_loop.session import Job
from learn.serialization import Serialized
from orca.learn._workers import WorkerManager
from orca.train import _worker
from ray_context import object_store
from ray_context.errors import WorkerError, WorkerTimeoutError
from ray_context.horovod.group import arrange_rendezvous
from ray_context.sizing import WorkerShape
from ray_context.workers.call import OnMessage
from ray_context.workers.group import START_SECONDS, WorkerGroup

_IN_STEP = "Every worker must take the same steps, and stop early only together."


@dataclass(frozen=True, eq=False)
class Team:
    """A loop may leave anything behind in its process, so none is taken over or handed on."""

    workers: WorkerManager
    loop: Serialized[_worker.Loop]

    def run(
        self, shape: WorkerShape, job: Job, start: Contents | None, on_message: OnMessage
    ) -> list[Any]:
        """What the loop returned, by rank."""
        with self.workers.fresh_group(shape) as group:
            return list(map(cloudpickle.loads, self._run(group, job, start, on_message)))

    def _run(
        self, group: WorkerGroup, job: Job, start: Contents | None, on_message: OnMessage
    ) -> list[bytes]:
        run = partial(group.run, echo=self.workers.settings.log_to_driver)
        patience = max(self.workers.settings.timeout, START_SECONDS)
        urls = tuple(run(_worker.prepare, job.backend, self.loop, timeout=patience))
        if job.backend == HOROVOD:
            arrange_rendezvous(group, patience)
        run(_worker.join, job.backend, urls, secrets.token_bytes(32), patience, timeout=patience)
        stored = (
            None if start is None else object_store.put(start)
        )  # once for each node, not worker
        finished: dict[int, float] = {}
        timeout = self.workers.settings.timeout
        try:
            return run(
                _worker.train,
                job,
                stored,
                patience,
                on_message=partial(_watch, on_message, finished),
                timeout=self.workers.settings.timeout,
            )
        except WorkerTimeoutError as error:
            # TensorFlow's collectives never fail for a peer that has returned: they only wait.
            if finished:
                raise WorkerError(
                    f"The worker of rank {error.rank} was silent for {timeout:g} s, "
                    f"as in a collective, and the loop of rank {sorted(finished)} had returned. "
                    f"{_IN_STEP} If it had work of its own left, pass a larger timeout=.",
                    error.rank,
                ) from error
            raise


def _watch(on_message: OnMessage, finished: dict[int, float], rank: int, message: Any) -> None:
    """Tells loops that are out of step from a lost worker, since a restart would not help them."""
    now = time.monotonic()
    if isinstance(message, _worker.Finished):
        finished[rank] = now
    elif not isinstance(message, _worker.Abandoned):
        on_message(rank, message)
    elif gone := [r for r, then in finished.items() if now - then > _worker.LINGER_SECONDS / 2]:
        raise WorkerError(
            f"The worker of rank {rank} waited in a collective, and the loop of rank {gone} had "
            f"returned. {_IN_STEP}",
            rank,
        )

"""Runs one attempt at a user's loop on a new group of workers."""

from __future__ import annotations

import secrets
import time
from functools import partial
from typing import Any

import cloudpickle

from learn.own_loop.backends import HOROVOD
from learn.own_loop.checkpoint import CheckpointData
from learn.own_loop.session import LoopSpec
from learn.serialization import Serialized
from orca.learn._workers import WorkerManager, WorkerSettings
from orca.train import _in_worker as in_worker
from ray_context import object_store
from ray_context.errors import WorkerError, WorkerTimeoutError
from ray_context.horovod.group import arrange_rendezvous
from ray_context.sizing import WorkerShape
from ray_context.workers.call import OnMessage
from ray_context.workers.group import START_SECONDS, WorkerGroup

_SAME_STEPS_ADVICE = (
    "Every worker must take the same steps, so if the loop stops early, make all workers stop at "
    "the same step."
)


class LoopWorkerManager(WorkerManager):
    """Manages a loop's workers, which end with each attempt and so are never idle."""

    def drop_lost(self) -> bool:
        # Asking the pool would start Ray, even for a run whose workers can never fit.
        return False


def launch(
    manager: WorkerManager,
    shape: WorkerShape,
    loop: Serialized[in_worker.Loop],
    spec: LoopSpec,
    checkpoint: CheckpointData | None,
    on_message: OnMessage,
) -> list[Any]:
    """Runs the loop on every worker, and returns what it returned, in rank order.

    The workers are new and are never reused, because the loop may change any state of its process.
    """
    with manager.fresh_group(shape) as group:
        _set_up(group, manager.settings, loop, spec.backend)
        return run_loop(group, manager.settings, spec, checkpoint, on_message)


def _set_up(
    group: WorkerGroup, settings: WorkerSettings, loop: Serialized[in_worker.Loop], backend: str
) -> None:
    """Loads the loop on every worker, and then forms the backend's process group."""
    timeout = _startup_timeout(settings)
    run = partial(group.run, timeout=timeout, echo=settings.log_to_driver)
    urls = tuple(run(in_worker.prepare, backend, loop))
    if backend == HOROVOD:
        arrange_rendezvous(group, timeout)
    run(in_worker.join, backend, urls, secrets.token_bytes(32), timeout)


def run_loop(
    group: WorkerGroup,
    settings: WorkerSettings,
    spec: LoopSpec,
    checkpoint: CheckpointData | None,
    on_message: OnMessage,
) -> list[Any]:
    """Runs the loop on workers that are set up.

    If one loop returns while another still waits for it, the loops are out of step. That raises a
    plain WorkerError rather than counting as a lost worker, since a restart would not help.
    """
    returned_at: dict[int, float] = {}  # by rank

    def receive(rank: int, message: Any) -> None:
        now = time.monotonic()
        if isinstance(message, in_worker.LoopReturned):
            returned_at[rank] = now
        elif isinstance(message, in_worker.PeerMissing):
            # A worker that has only just returned is still in the group, and is not the cause.
            left = [r for r, at in returned_at.items() if now - at > in_worker.LINGER_SECONDS / 2]
            if left:
                raise WorkerError(
                    f"The worker of rank {rank} waited in a collective, and the loop of rank "
                    f"{left} had returned. {_SAME_STEPS_ADVICE}",
                    rank,
                )
        else:
            on_message(rank, message)

    # The object store sends the checkpoint once to each node, rather than to each worker.
    checkpoint_ref = None if checkpoint is None else object_store.put(checkpoint)
    try:
        pickles = group.run(
            in_worker.run_loop,
            spec,
            checkpoint_ref,
            _startup_timeout(settings),
            on_message=receive,
            timeout=settings.timeout,
            echo=settings.log_to_driver,
        )
    except WorkerTimeoutError as error:
        # TensorFlow's collectives never fail for a peer that has returned. They only wait.
        if returned_at:
            raise WorkerError(
                f"The worker of rank {error.rank} was silent for {settings.timeout:g} s, as in a "
                f"collective, and the loop of rank {sorted(returned_at)} had returned. "
                f"{_SAME_STEPS_ADVICE} If it had work of its own left, pass a larger timeout=.",
                error.rank,
            ) from error
        raise
    return list(map(cloudpickle.loads, pickles))


def _startup_timeout(settings: WorkerSettings) -> float:
    """Returns the limit for orca's own waits, which a short `timeout=` must not cut off."""
    return max(settings.timeout, START_SECONDS)

"""The three calls that a worker gets: load the loop, meet the peers, and run it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from learn.errors import ArgumentError, PeerError
from learn.own_loop import backends, pickling
from learn.own_loop.session import Job, Session
from learn.serialization import Serialized
from orca.learn._in_worker import worker_info_of
from orca.train._inside import inside
from ray_context.errors import NodeLostError
from ray_context.workers.messages import ErrorReport
from ray_context.workers.worker import Worker

Loop = Callable[[], Any]

_FLUSH_POLL_SECONDS = 0.002
# A worker whose loop has returned stays in the group this long, for peers to end its last exchange.
LINGER_SECONDS = 3.0


@dataclass(frozen=True)
class Finished:
    """The loop has returned."""


@dataclass(frozen=True)
class Abandoned:
    """A collective has failed for want of a peer."""


def prepare(worker: Worker, backend: str, loop: Serialized[Loop]) -> str:
    """Imports on every worker first, so that none is left waiting for one whose import fails."""
    place = worker.slot
    backends.announce(
        worker_info_of(worker), local_size=place.local_size, node_rank=place.node_rank
    )
    backends.load(backend)
    worker.instance = loop.open()
    return worker.free_url()


def join(
    worker: Worker, backend: str, urls: tuple[str, ...], secret: bytes, timeout: float
) -> None:
    worker_info = replace(worker_info_of(worker), urls=urls, secret=secret, timeout=timeout)
    _blaming_peers(worker, lambda: backends.join(backend, worker_info))


def train(worker: Worker, job: Job, stored: Any, timeout: float) -> bytes:
    """`stored` refers to the checkpoint to start from, if there is one."""
    link = _Link(worker, timeout)
    start = None if stored is None else worker.fetch(stored)
    with inside(Session(job, worker_info_of(worker), link, start)):
        try:
            value = _blaming_peers(worker, worker.instance)
        except Exception:
            if link.failure is not None:  # TensorFlow would hide it in an error of its own
                raise link.failure from None
            raise
    worker.send(Finished())
    threading.Timer(LINGER_SECONDS, backends.leave, (job.backend,)).start()
    try:
        return pickling.dumps(value)
    except Exception as error:
        raise ArgumentError(
            f"The loop returned a {type(value).__name__} that cannot be pickled: {error}. Return "
            "plain values, such as a model's state_dict() or get_weights()."
        ) from None


def _blaming_peers(worker: Worker, call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Exception as error:
        # Once the driver has asked for the end, the cause lies elsewhere.
        if not worker.stop_requested():
            if not (backends.is_from_a_peer(error) or ErrorReport.of(error).caused_by_peer):
                raise
            if not isinstance(error, NodeLostError):
                worker.send(Abandoned())
        raise PeerError(f"{type(error).__name__}: {error}") from error


class _Link:
    def __init__(self, worker: Worker, timeout: float) -> None:
        self._worker, self._timeout = worker, timeout
        self.send, self.stop_requested = worker.send, worker.stop_requested
        self.failure: Exception | None = None  # why rows could not be fetched

    def fetch(self, ref: Any) -> Any:
        try:
            return self._worker.fetch(ref)
        except Exception as error:
            self.failure = error
            raise

    def flush(self) -> None:
        # The driver asks for more only when it has what it last asked for.
        deadline = time.monotonic() + self._timeout
        self._await_taken(deadline)
        self.send(None)
        self._await_taken(deadline)

    def _await_taken(self, deadline: float) -> None:
        while True:
            time.sleep(_FLUSH_POLL_SECONDS)
            if self._worker.outbox.empty() or self.stop_requested() or time.monotonic() > deadline:
                return

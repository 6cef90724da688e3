"""Watches one call on every worker of a group until it ends, one way or another."""

import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from tqdm import tqdm

from ray_context import background, object_store
from ray_context.errors import RayLostError, WorkerError, WorkerLostError, WorkerTimeoutError
from ray_context.runtime import liveness, termination
from ray_context.workers import exit_reason, heartbeat
from ray_context.workers.messages import ErrorReport, OutputLine, ReturnValue, WarningReport

# How long workers get to return by themselves after a peer's error or an interrupt.
GRACE_SECONDS = 3.0
# A turn of the watching loop counts as this long at most. In a longer one the driver itself was
# paused or busy, which is no fault of the workers.
_LONGEST_TURN_SECONDS = 1.0

OnMessage = Callable[[int, Any], None]

_SHOWN: dict[Any, Any] = {}  # the warnings that Python's default filter shows only once


class Call:
    def __init__(
        self,
        actors: Sequence[Any],
        workers: Sequence[exit_reason.Identity],
        function: Callable[..., Any],
        args: tuple[Any, ...],
        *,
        on_message: OnMessage | None,
        timeout: float,
        echo: bool,
    ) -> None:
        self._actors, self._workers = actors, workers
        self._on_message = on_message
        self._timeout = timeout
        self._echo = echo
        liveness.check()  # Ray checks nothing before it puts large arguments in the object store
        try:
            self._pending = {a.start.remote(function, args): rank for rank, a in enumerate(actors)}
        except object_store.STORE_FULL_ERRORS:
            raise object_store.store_full_error() from None
        self._outcomes: dict[int, ReturnValue | ErrorReport | RayError] = {}
        self._warned: set[WarningReport] = set()
        self._inbox: deque[tuple[int, Any]] = deque()  # outlives an interrupt
        self._refusal: Exception | None = None  # why the driver could not handle a message
        self._stopping = False
        self._seconds_left = timeout
        self._counted_until = time.monotonic()
        self._heartbeat = heartbeat.Heartbeat([worker.server for worker in workers])
        self._frozen: int | None = None

    @property
    def deadline(self) -> float:
        """When the call would time out if no more messages came, by time.monotonic."""
        return self._counted_until + self._seconds_left

    @property
    def workers_are_free(self) -> bool:
        """Whether every worker is alive and has left the call."""
        left = [o for o in self._outcomes.values() if not isinstance(o, RayError)]
        return len(left) == len(self._actors)

    def result(self) -> list[Any]:
        """What each rank returned. Raises the error that the failure began with."""
        try:
            with termination.preserving_exit_status():
                self._watch()
        except BaseException:  # an interrupt
            self._stop()
            with suppress(RayLostError):
                self._watch()
            raise
        if self._refusal is not None:
            raise self._refusal
        returned = {r: o.value for r, o in self._outcomes.items() if isinstance(o, ReturnValue)}
        if len(returned) < len(self._actors):
            raise self._root_cause()
        return [returned[rank] for rank in range(len(self._actors))]

    def _stop(self) -> None:
        if not self._stopping:
            self._stopping = True
            self._seconds_left = GRACE_SECONDS

    def _watch(self) -> None:
        self._drain()
        while self._pending and self._seconds_left > 0:
            self._count_time()
            background.raise_if_cancelled()
            if not self._stopping:
                termination.check()
                self._find_frozen()
            for ref in ray.wait(list(self._pending), timeout=0.1)[0]:
                try:
                    messages = ray.get(ref) or []
                except RayError as error:
                    messages = [error.with_traceback(None)]  # whose frames would hold the rows
                rank = self._pending.pop(ref)  # only now, so that an interrupted get is repeated
                self._heartbeat.heard_from(rank)
                if not any(isinstance(m, ReturnValue | ErrorReport | RayError) for m in messages):
                    self._pending[self._actors[rank].poll.remote(self._stopping)] = rank
                self._inbox.extend((rank, message) for message in messages)
                self._drain()

    def _count_time(self) -> None:
        now = time.monotonic()
        self._seconds_left -= min(now - self._counted_until, _LONGEST_TURN_SECONDS)
        self._counted_until = now

    def _find_frozen(self) -> None:
        if frozen := list(filter(self._heartbeat.is_frozen, self._pending.values())):
            self._frozen = min(frozen)
            self._stop()

    def _drain(self) -> None:
        while self._inbox:
            self._receive(*self._inbox.popleft())

    def _receive(self, rank: int, message: Any) -> None:
        if not self._stopping:
            self._seconds_left = self._timeout
        if isinstance(message, ReturnValue | ErrorReport | RayError):
            self._outcomes[rank] = message
            if not isinstance(message, ReturnValue):
                self._stop()
        elif isinstance(message, OutputLine):
            if self._echo:
                tqdm.write(f"[rank {rank}] {message.line}", getattr(sys, message.stream))
        elif isinstance(message, WarningReport):
            if message not in self._warned:
                self._warned.add(message)
                # This file and its line would say nothing of where the warning came from.
                warnings.warn_explicit(
                    message.text, message.category, "<worker>", 0, __name__, _SHOWN
                )
        elif self._on_message is not None:
            try:
                self._on_message(rank, message)
            except Exception as error:  # later messages still count, such as a snapshot
                self._refusal = self._refusal or error
                self._stop()

    def _root_cause(self) -> RuntimeError:
        liveness.check()
        workers = self._workers
        if (rank := self._frozen) is not None:
            why = exit_reason.cause(workers[rank], None) or (
                f"its process on {workers[rank].ip} was frozen, and missed {heartbeat.MISSES} "
                "heartbeats in a row. Check whether it was stopped, or its machine is swapping."
            )
            return WorkerLostError(f"The worker of rank {rank} was lost: {why}", rank)
        for rank, outcome in self._outcomes.items():
            if isinstance(outcome, object_store.STORE_FULL_ERRORS):
                return object_store.store_full_error(workers[rank].ip)
            if isinstance(outcome, RayError) and not isinstance(outcome, object_store.LOSS_ERRORS):
                return WorkerError(f"The worker of rank {rank} could not answer: {outcome}", rank)
        raised = [(rank, o) for rank, o in self._outcomes.items() if isinstance(o, ErrorReport)]
        began_with_a_death = isinstance(next(iter(self._outcomes.values()), None), RayError)
        for rank, report in raised:
            if not (report.caused_by_peer or began_with_a_death):
                return report.to_error(rank)
        dead = {rank: o for rank, o in self._outcomes.items() if isinstance(o, RayError)}
        silent = [rank for rank in range(len(self._actors)) if rank not in self._outcomes]
        one_on_each_node = {workers[rank].node: rank for rank in reversed(silent)}.values()
        for rank in [*dead, *one_on_each_node]:
            if cause := exit_reason.cause(workers[rank], dead.get(rank)):
                return WorkerLostError(f"The worker of rank {rank} was lost: {cause}", rank)
        if silent:
            return WorkerTimeoutError(
                f"The workers of rank {silent} stopped making progress and were ended. If one "
                f"step can take longer than {self._timeout:g} s, pass a larger timeout=."
                + "".join(f"\nRank {rank} reported {report.summary}" for rank, report in raised),
                silent[0],
            )
        # Each blames another: rows were lost, the network failed, or one came back too late.
        reports = (f"Rank {rank} reported {report.summary}" for rank, report in raised)
        return WorkerLostError("\n".join(reports), raised[0][0])

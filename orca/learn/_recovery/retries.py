"""Runs a call again after it has lost a worker or a node."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Protocol, TypeVar

from orca.learn._workers import WorkerSettings
from ray_context.errors import NodeLostError, ResourceError, StoreFullError, WorkerLostError
from ray_context.runtime import termination
from ray_context.sizing import WorkerShape

T = TypeVar("T")

_LOG = logging.getLogger("orca")


class Workers(Protocol):
    """An estimator's WorkerManager, or those of a user's own loop."""

    @property
    def settings(self) -> WorkerSettings: ...

    def shape(self) -> WorkerShape: ...

    def was_lost(self) -> bool: ...

    def await_nodes(self, shape: WorkerShape) -> None: ...


@termination.preserving_exit_status()
def run_with_retries(
    manager: Workers,
    attempt: Callable[[WorkerShape], T],
    on_restart: Callable[[], None] = lambda: None,
    *,
    kept: str = "The estimator keeps its last snapshot.",
) -> T:
    """The user's own exceptions pass through: only a loss is worth another attempt.

    `kept` tells, on giving up, what is left of the work.
    """
    most, causes = manager.settings.max_failures, list[str]()
    if manager.was_lost():
        _LOG.warning("A worker was lost while idle. New workers start from the last snapshot.")
        on_restart()
    shape = manager.shape()  # once, since a cluster's own size shrinks with each node that it loses
    while True:
        try:
            manager.await_nodes(shape)
            return attempt(shape)
        except (WorkerLostError, NodeLostError) as loss:
            causes.append(str(loss))
            if len(causes) > most:
                raise WorkerLostError(
                    f"Gave up after {len(causes)} failure(s), since max_failures is {most}. "
                    f"{kept}\n{_listed(causes)}",
                    getattr(loss, "rank", None),
                ) from loss
            _LOG.warning("Restart %d of at most %d. %s", len(causes), most, loss)
            on_restart()
        except ResourceError as shortage:
            if not causes or isinstance(shortage, StoreFullError):
                raise
            raise ResourceError(
                f"The workers cannot be restarted. {shortage} With min_workers=, a call goes on "
                f"with fewer. {kept}\n{_listed(causes)}"
            ) from None


def _listed(causes: list[str]) -> str:
    return "\n".join(f"{number}. {cause}" for number, cause in enumerate(causes, 1))

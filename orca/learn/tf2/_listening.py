"""Brings each finished epoch to the callbacks that stay on the driver."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from learn.distributed.channel import Notice
from learn.state.snapshot import Snapshot
from orca.learn._estimator import BaseEstimator
from orca.learn._reporting.mlflow import MLflowLogger
from orca.learn._reporting.progress import Display, Listeners

_EPOCHS = "epochs"


class EpochDisplay(Display):
    """A Keras callback has no channel, so notices are made here, of the snapshots' history."""

    _told = 0

    def goes_on_from(self, snapshot: Snapshot) -> None:
        super().goes_on_from(snapshot)
        self._told = len(snapshot.history)

    def reached(self, snapshot: Snapshot) -> None:
        super().reached(snapshot)
        for stats in snapshot.history[self._told :]:
            self.deliver(Notice(_EPOCHS, stats))
        self._told = len(snapshot.history)


@contextmanager
def listening(
    loggers: Sequence[MLflowLogger], estimator: BaseEstimator, call: Mapping[str, Any], resume: bool
) -> Iterator[Listeners]:
    with ExitStack() as stack:
        listeners = [stack.enter_context(x._tracking(estimator, call, resume)) for x in loggers]

        def tell(stats: Mapping[str, Any]) -> None:
            for listener in listeners:
                listener(stats)

        yield {_EPOCHS: tell}

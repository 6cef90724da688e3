"""Callbacks with a half on the driver, where files, credentials and the user are."""

from __future__ import annotations

import numbers
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from learn.distributed.channel import Notice
from learn.errors import ArgumentError
from learn.pytorch.callbacks import CallbackList
from orca._ported.torch_callbacks import Callback

if TYPE_CHECKING:
    from learn.pytorch.runner import TorchRunner
    from orca.learn._estimator import BaseEstimator
    from orca.learn._reporting.progress import Listeners

Listener = Callable[[Any], None]

_COUNTS = ("epoch", "batch_count", "num_samples")


@dataclass(frozen=True)
class Run:
    """A call of fit, as the driver sees it."""

    estimator: BaseEstimator
    arguments: Mapping[str, Any]  # those that are worth a record
    resume: bool


class Reporter(Callback):
    def __init__(self) -> None:
        self._key = uuid.uuid4().hex

    def _listening(self, run: Run) -> AbstractContextManager[Listener]:
        """Held on the driver for the length of the call, whatever workers come and go."""
        raise NotImplementedError

    def _tell(self, runner: TorchRunner, content: Any) -> None:
        if runner.rank == 0:
            runner._channel.send(Notice(self._key, content))


@contextmanager
def listening(hooks: CallbackList, run: Run) -> Iterator[Listeners]:
    reporters = (callback for callback in hooks if isinstance(callback, Reporter))
    with ExitStack() as stack:
        yield {each._key: stack.enter_context(each._listening(run)) for each in reporters}


def scalars(stats: Mapping[str, Any]) -> dict[str, float]:
    """What is worth a chart."""
    return {
        name: float(value)
        for name, value in stats.items()
        if name not in _COUNTS
        and (isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.numel() == 1))
    }


def once_each(write: Callable[[int, Any], None]) -> Listener:
    """For notices of (kind, step, values). Restarted workers tell of some steps again."""
    last: dict[str, int] = {}

    def listener(notice: tuple[str, int, Any]) -> None:
        kind, step, values = notice
        if step > last.get(kind, -1):
            last[kind] = step
            write(step, values)

    return listener


def require(callback: Any, package: str) -> None:
    if not find_spec(package):
        raise ArgumentError(
            f"{type(callback).__name__} needs {package} on the driver. Install "
            f"orca-estimator[{package}]."
        )

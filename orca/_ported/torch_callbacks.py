"""The callbacks' public base classes, which add the hooks of BigDL 2.0 to the loop's own."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from learn.creators import create
from learn.pytorch import callbacks
from learn.pytorch.data import tensors

if TYPE_CHECKING:
    from learn.pytorch.runner_view import RunnerView

_CALL = ("set_model", "on_train_begin", "on_train_end", "on_epoch_begin", "on_epoch_end")
_STEP = ("on_batch_begin", "on_batch_end")


class Callback(callbacks.Callback):
    """Override any hook. docs/callbacks.md gives their order, and docs/porting.md the old ones."""

    def set_model(self, model: Any) -> None:
        """Older hook: before `on_train_begin`. Sets `self.model`."""
        self.model = model

    def on_train_begin(self) -> None:
        """Older hook: at the start of `fit`."""

    def on_train_end(self, logs: Any = None) -> None:
        """Older hook: at the end of `fit`, with the last epoch's statistics."""

    def on_epoch_begin(self, epoch: int) -> None:
        """Older hook: before an epoch of training, counted from 1."""

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Older hook: after an epoch of training, with its statistics."""

    def on_batch_begin(self, batch: int) -> None:
        """Older hook: before a step of training, counted from 0 in each epoch."""

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        """Older hook: after a step of training, with `runner.metrics_stats`."""


class MainCallback(callbacks.MainCallback, Callback):
    """Does the work of a step. A call takes at most one, and its hooks run first."""


def translated(given: Any) -> list[Any]:
    """Adds a caller for each callback that has old hooks. Such an object needs no base class."""
    listed = [] if given is None else list(tensors.as_tuple(given))
    old = [each for each in listed if not isinstance(each, type) and _has(each, *_CALL, *_STEP)]
    kept = [x for x in listed if isinstance(x, callbacks.Callback) or not any(x is o for o in old)]
    return kept + [(_StepCaller if _has(each, *_STEP) else _Caller)(each) for each in old]


def _has(callback: Any, *hooks: str) -> bool:
    stock = vars(Callback)
    return any(getattr(type(callback), hook, stock[hook]) is not stock[hook] for hook in hooks)


class _Caller(callbacks.Callback):
    def __init__(self, callback: Any) -> None:
        self.callback = callback

    def before_run(self, runner: RunnerView) -> None:
        if hasattr(self.callback, "set_model"):
            self.callback.set_model(runner.model)
        else:
            self.callback.model = runner.model
        self._call("on_train_begin")

    def after_run(self, runner: RunnerView) -> None:
        self._call("on_train_end", logs=runner.epoch_stats)

    def before_train_epoch(self, runner: RunnerView) -> None:
        self._call("on_epoch_begin", epoch=runner.epochs + 1)

    def after_train_epoch(self, runner: RunnerView) -> None:
        self._call("on_epoch_end", epoch=runner.epochs, logs=runner.epoch_stats)

    def _call(self, hook: str, **offered: Any) -> None:
        if hasattr(self.callback, hook):
            create(getattr(self.callback, hook), **offered)


class _StepCaller(_Caller):
    """Apart, since a hook on steps costs each a vote."""

    def before_train_iter(self, runner: RunnerView) -> None:
        self._call("on_batch_begin", batch=runner.batch_idx)

    def after_train_iter(self, runner: RunnerView) -> None:
        self._call("on_batch_end", batch=runner.batch_idx, logs=runner.metrics_stats)

"""The public base classes of callbacks, which add the hooks of BigDL 2.0 to those of the loop."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from learn.creators import create
from learn.pytorch import callbacks
from learn.pytorch.data import tensors

if TYPE_CHECKING:
    from learn.pytorch.runner_view import RunnerView

_OLD_FIT_HOOKS = ("set_model", "on_train_begin", "on_train_end", "on_epoch_begin", "on_epoch_end")
_OLD_STEP_HOOKS = ("on_batch_begin", "on_batch_end")


class Callback(callbacks.Callback):
    """The base class of callbacks. Override any of its hooks.

    It also calls the hooks under the older names that BigDL Orca and Analytics Zoo gave them.
    """

    def set_model(self, model: Any) -> None:
        """An older hook that runs before `on_train_begin`, and sets `self.model`."""
        self.model = model

    def on_train_begin(self) -> None:
        """An older hook that runs at the start of `fit`."""

    def on_train_end(self, logs: Any = None) -> None:
        """An older hook that runs at the end of `fit`, with the last epoch's statistics."""

    def on_epoch_begin(self, epoch: int) -> None:
        """An older hook that runs before each training epoch, counted from 1."""

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """An older hook that runs after each training epoch, with its statistics."""

    def on_batch_begin(self, batch: int) -> None:
        """An older hook that runs before each training step, counted from 0 in each epoch."""

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        """An older hook that runs after each training step, with `runner.metrics_stats`."""


class MainCallback(callbacks.MainCallback, Callback):
    """The callback that does the work of a step. A call takes at most one, and it runs first."""


def adapt_old_hooks(user_callbacks: Any) -> list[Any]:
    """Returns the user's callbacks as a list, plus an adapter for each one with older hooks.

    An object that has only older hooks needs no base class, and is replaced by its adapter.
    """
    originals, adapters = [], []
    for callback in () if user_callbacks is None else tensors.as_tuple(user_callbacks):
        is_old = not isinstance(callback, type) and _overrides(
            callback, *_OLD_FIT_HOOKS, *_OLD_STEP_HOOKS
        )
        if is_old:
            adapter_class = _StepCaller if _overrides(callback, *_OLD_STEP_HOOKS) else _Caller
            adapters.append(adapter_class(callback))
        if isinstance(callback, callbacks.Callback) or not is_old:
            originals.append(callback)
    return [*originals, *adapters]


def _overrides(callback: Any, *hooks: str) -> bool:
    """Returns whether the callback's class overrides any of these hooks."""
    defaults = vars(Callback)
    return any(
        getattr(type(callback), hook, defaults[hook]) is not defaults[hook] for hook in hooks
    )


class _Caller(callbacks.Callback):
    """Calls a callback's older hooks for the fit and its epochs from the current hooks.

    Checkpoints store each callback's state under its class name, so neither adapter may be renamed.
    """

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

    def _call(self, hook: str, **arguments: Any) -> None:
        if hasattr(self.callback, hook):
            create(getattr(self.callback, hook), **arguments)


class _StepCaller(_Caller):
    """Also calls the older step hooks.

    It is a separate class because any step hook makes the workers vote on stopping in every step.
    """

    def before_train_iter(self, runner: RunnerView) -> None:
        self._call("on_batch_begin", batch=runner.batch_idx)

    def after_train_iter(self, runner: RunnerView) -> None:
        self._call("on_batch_end", batch=runner.batch_idx, logs=runner.metrics_stats)

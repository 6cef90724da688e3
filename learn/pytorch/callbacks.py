"""The training loop's extension points. Each worker runs its own copy of a callback."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from learn.errors import ArgumentError
from learn.pytorch.adapters import compiled
from learn.pytorch.data import tensors
from learn.pytorch.losses.wrapper import LossWrapper

if TYPE_CHECKING:
    from learn.pytorch.runner import TorchRunner


class Callback:
    """Override any hook. Those for a stage fall back to `before_epoch`, `after_iter` and the like.

    On a step for which this worker has no rows, `runner.batch`, `.output` and `.target` have none.
    """

    def before_run(self, runner: TorchRunner) -> None:
        """Once, at the start of `fit`."""

    def after_run(self, runner: TorchRunner) -> None:
        """Once, at the end of `fit`."""

    def before_epoch(self, runner: TorchRunner) -> None:
        """Before each pass of training, validation or prediction."""

    def after_epoch(self, runner: TorchRunner) -> None:
        """After each pass of training, validation or prediction."""

    def before_iter(self, runner: TorchRunner) -> None:
        """Before each batch of training, validation or prediction."""

    def after_iter(self, runner: TorchRunner) -> None:
        """After each batch of training, validation or prediction."""

    def before_train_epoch(self, runner: TorchRunner) -> None:
        self.before_epoch(runner)

    def before_val_epoch(self, runner: TorchRunner) -> None:
        self.before_epoch(runner)

    def before_pred_epoch(self, runner: TorchRunner) -> None:
        self.before_epoch(runner)

    def after_train_epoch(self, runner: TorchRunner) -> None:
        """After validation. `runner.epoch_stats` is the same on every worker."""
        self.after_epoch(runner)

    def after_val_epoch(self, runner: TorchRunner) -> None:
        self.after_epoch(runner)

    def after_pred_epoch(self, runner: TorchRunner) -> None:
        self.after_epoch(runner)

    def before_train_iter(self, runner: TorchRunner) -> None:
        self.before_iter(runner)

    def before_val_iter(self, runner: TorchRunner) -> None:
        self.before_iter(runner)

    def before_pred_iter(self, runner: TorchRunner) -> None:
        self.before_iter(runner)

    def after_train_iter(self, runner: TorchRunner) -> None:
        """Numbers added to `runner.metrics_stats` here reach the epoch's statistics."""
        self.after_iter(runner)

    def after_val_iter(self, runner: TorchRunner) -> None:
        self.after_iter(runner)

    def after_pred_iter(self, runner: TorchRunner) -> None:
        self.after_iter(runner)

    def every_n_epoch(self, runner: TorchRunner, n: int) -> bool:
        """In `after_train_epoch`: whether the epochs finished are a multiple of `n`."""
        return n > 0 and runner.epochs % n == 0

    def every_n_iter(self, runner: TorchRunner, n: int) -> bool:
        """In `after_train_iter`: whether the steps finished are a multiple of `n`."""
        return n > 0 and runner.global_step % n == 0


class MainCallback(Callback):
    """Does the work of a step. A call takes at most one, and its hooks run first."""

    def on_iter_forward(self, runner: TorchRunner) -> None:
        """Sets `runner.output`, `runner.target` and `runner.loss` from `runner.batch`."""
        if not isinstance(runner.batch, list | tuple) or len(runner.batch) < 2:
            raise ArgumentError(
                f"A batch must be (*features, target), and this one holds only "
                f"{tensors.describe(runner.batch)} in a {type(runner.batch).__name__}. For other "
                "forms, override MainCallback.on_iter_forward, or an operator's hooks."
            )
        *features, runner.target = runner.batch
        runner.output = _forward(runner, features)
        if isinstance(criterion := runner.criterion, LossWrapper):
            runner.loss = criterion.of_batch(runner.output, runner.target, runner._strategy)
        elif criterion is not None:
            runner.loss = criterion(*tensors.spread(runner.output), *tensors.spread(runner.target))

    def on_train_forward(self, runner: TorchRunner) -> None:
        """In training. By default, `on_iter_forward`."""
        self.on_iter_forward(runner)

    def on_val_forward(self, runner: TorchRunner) -> None:
        """In validation and `evaluate`. By default, `on_iter_forward`."""
        self.on_iter_forward(runner)

    def on_iter_backward(self, runner: TorchRunner) -> None:
        """When `backward()` returns, the gradients are those of the whole global batch."""
        for optimizer in runner.optimizers:
            optimizer.zero_grad()
        runner.scaler.scale(runner.loss).backward()
        runner._apply_gradients()

    def on_lr_adjust(self, runner: TorchRunner) -> None:
        """After an epoch's steps, or after each. ReduceLROnPlateau is stepped after validation."""
        runner._schedule.step()

    def on_pred_forward(self, runner: TorchRunner) -> None:
        """Leaves a NumPy array in `runner.output`, or a tuple or dict of them."""
        runner.output = tensors.mapped(tensors.to_numpy, _forward(runner, runner.batch))


def _forward(runner: TorchRunner, features: list[Any]) -> Any:
    if len(runner.models) > 1:
        raise ArgumentError(
            "With several models, pass a MainCallback or a training_operator_cls that says how "
            "to use them."
        )
    if len(features) == 1 and not runner.input_signature.one_input:
        features = list(tensors.spread(features[0]))
    try:
        return runner.model(*features)
    except (RuntimeError, TypeError) as error:
        compiled.refuse_full_graph(error)
        error.add_note(f"The model was called with: {tensors.describe(features)}")
        raise


class CallbackList:
    """The callbacks of one call, in order."""

    def __init__(self, callbacks: Any) -> None:
        given = [] if callbacks is None else list(tensors.spread(callbacks))
        for callback in given:
            if not isinstance(callback, Callback):
                raise ArgumentError(
                    f"callbacks= takes objects of orca.learn.pytorch.callbacks.Callback, not "
                    f"{callback!r}."
                )
        mains = [callback for callback in given if isinstance(callback, MainCallback)]
        if len(mains) > 1:
            raise ArgumentError("callbacks= takes at most one MainCallback. Combine them.")
        self.main = mains[0] if mains else MainCallback()
        self._callbacks = [
            self.main,
            *(callback for callback in given if callback is not self.main),
        ]

    def __iter__(self) -> Iterator[Callback]:
        return iter(self._callbacks)

    def call(self, hook: str, runner: TorchRunner) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(runner)

    def overrides(self, *hooks: str) -> bool:
        return any(
            getattr(getattr(callback, hook), "__func__", None) is not getattr(MainCallback, hook)
            for callback in self._callbacks
            for hook in hooks
            if hasattr(callback, hook)
        )

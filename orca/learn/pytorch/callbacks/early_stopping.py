"""A callback that ends training when a metric has stopped improving."""

import copy
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

from learn import metric_names
from learn.errors import ArgumentError
from learn.pytorch.adapters import compiled
from learn.pytorch.callbacks import ReadsStats
from learn.pytorch.runner_view import RunnerView
from orca.learn import _arguments as arguments
from orca.learn._fit_request import FitContext
from orca.learn.pytorch.callbacks._on_driver import DriverCallback, Receiver, scalars

__all__ = ["EarlyStopping"]

_ARGUMENT = "EarlyStopping's monitor="
# The attributes that rank 0 sends to the driver's object after each epoch.
_RESULTS = ("best", "best_epoch", "stopped_epoch")


class EarlyStopping(DriverCallback, ReadsStats):
    """Ends `fit` once `monitor` has not improved for `patience` epochs in a row.

    Afterwards `best`, `best_epoch` and `stopped_epoch` are set on the driver's object too.

    Args:
        monitor: The name of a result of an epoch, such as "val_loss", "val_auc" or "loss". Other
            spellings, such as "AUC", work too. A name that matches nothing is refused.
        patience: How many epochs in a row may pass without an improvement.
        min_delta: A smaller change than this does not count as an improvement.
        mode: "min" or "max". "auto" infers it from the name, and raises if that is unclear.
        restore_best_weights: Ends the call with the best epoch's weights, even if all epochs ran.
    """

    monitor: str
    patience: int
    min_delta: float
    mode: str
    restore_best_weights: bool

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 0,
        min_delta: float = 0.0,
        mode: str = "auto",
        restore_best_weights: bool = False,
    ) -> None:
        if not isinstance(min_delta, Real) or not float(min_delta) >= 0:
            raise ArgumentError(f"min_delta must be a number of at least 0, not {min_delta!r}.")
        self.monitor, self.min_delta = str(monitor), min_delta
        self.patience = arguments.count("patience", patience, least=0)
        mode = arguments.choice("mode", mode, ("auto", "min", "max"))
        self.mode = _mode_of(self.monitor) if mode == "auto" else mode
        self.restore_best_weights = arguments.flag("restore_best_weights", restore_best_weights)
        self._reset()

    def _reset(self) -> None:
        self.best: float | None = None
        self.best_epoch: int | None = None
        self.stopped_epoch: int | None = None
        self._waited = 0
        self._weights: list[dict[str, Any]] = []

    def check_names(self, keys: Collection[str]) -> None:
        metric_names.require(self.monitor, keys, _ARGUMENT)

    def before_run(self, runner: RunnerView) -> None:
        self._reset()

    def after_train_epoch(self, runner: RunnerView) -> None:
        stats = scalars(runner.epoch_stats)
        key = metric_names.require(self.monitor, stats, _ARGUMENT)
        self._record_epoch(runner.epochs, stats[key])
        if self.best_epoch == runner.epochs and self.restore_best_weights:
            models = runner.train_state.bare_models
            self._weights = [copy.deepcopy(compiled.state_dict(model)) for model in models]
        elif self.stopped_epoch == runner.epochs:
            runner.stop = True
        self._send_to_driver(runner, {name: getattr(self, name) for name in _RESULTS})

    def after_run(self, runner: RunnerView) -> None:
        for model, weights in zip(runner.train_state.bare_models, self._weights, strict=False):
            compiled.load_state_dict(model, weights)

    def _record_epoch(self, epoch: int, value: float) -> None:
        self._waited += 1
        if self._is_better(value):
            self.best, self.best_epoch, self._waited = value, epoch, 0
        elif self._waited >= self.patience:
            self.stopped_epoch = epoch

    def _is_better(self, value: float) -> bool:
        if self.best is None:
            return not math.isnan(value)
        return (self.best - value if self.mode == "min" else value - self.best) > self.min_delta

    @contextmanager
    def _open_on_driver(self, fit: FitContext) -> Iterator[Receiver]:
        self._reset()
        yield vars(self).update
        if self.best is None and (epochs := len(fit.store.epoch_results)):
            # A resumed call that had finished runs no hook, so its history gives the results.
            for stats in fit.store.snapshot.history[-epochs:]:
                key = metric_names.find(self.monitor, stats)
                self._record_epoch(stats["epoch"], math.nan if key is None else stats[key])


def _mode_of(monitor: str) -> str:
    if (mode := metric_names.mode_of(monitor)) is None:
        raise ArgumentError(
            f"EarlyStopping cannot tell from the name whether {monitor!r} should fall or rise. "
            "Pass mode='min' or mode='max'."
        )
    return mode

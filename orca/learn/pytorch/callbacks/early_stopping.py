"""A callback that ends training when a metric has stopped improving."""

import copy
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

from learn.errors import ArgumentError
from learn.pytorch.adapters import compiled
from learn.pytorch.runner_view import RunnerView
from orca.learn import _arguments as arguments
from orca.learn._fit_request import FitContext
from orca.learn.pytorch.callbacks._on_driver import DriverCallback, Receiver, scalars

__all__ = ["EarlyStopping"]

# The direction in which a metric improves, by the words in its name.
_MODE_PATTERNS = {
    "min": "loss|mse|mae|error|entropy|divergence|poisson",
    "max": "acc|auc|auroc|f1|precision|recall",
}
# The attributes that rank 0 sends to the driver's object after each epoch.
_RESULTS = ("best", "best_epoch", "stopped_epoch")


class EarlyStopping(DriverCallback):
    """Ends `fit` once `monitor` has not improved for `patience` epochs in a row.

    Afterwards `best`, `best_epoch` and `stopped_epoch` are set on the driver's object too.

    Args:
        monitor: A key of an epoch's statistics.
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
        self.mode = _resolve_mode(
            self.monitor, arguments.choice("mode", mode, ("auto", *_MODE_PATTERNS))
        )
        self.restore_best_weights = arguments.flag("restore_best_weights", restore_best_weights)
        self._reset()

    def _reset(self) -> None:
        self.best: float | None = None
        self.best_epoch: int | None = None
        self.stopped_epoch: int | None = None
        self._waited = 0
        self._weights: list[dict[str, Any]] = []

    def before_run(self, runner: RunnerView) -> None:
        self._reset()

    def after_train_epoch(self, runner: RunnerView) -> None:
        if self.monitor not in (stats := scalars(runner.epoch_stats)):
            raise ArgumentError(
                f"EarlyStopping monitors {self.monitor!r}, and the epoch has {list(stats)}. Name "
                "one of those, or pass validation_data= to fit."
            )
        self._record_epoch(runner.epochs, stats[self.monitor])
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
                self._record_epoch(stats["epoch"], stats.get(self.monitor, math.nan))


def _resolve_mode(monitor: str, mode: str) -> str:
    matches = [name for name, words in _MODE_PATTERNS.items() if re.search(words, monitor.lower())]
    if mode == "auto" and len(matches) != 1:
        raise ArgumentError(f"Say whether {monitor!r} should fall or rise: mode='min' or 'max'.")
    return matches[0] if mode == "auto" else mode

"""What a search optimises, and when a trial has done enough."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from learn.creators import count_arguments, unwrap_partial
from learn.errors import ArgumentError
from orca.automl._metrics import FORMULAS, MAXIMISED, Scorer
from orca.learn import _arguments as arguments

SCORE = "orca_score"  # the metric's name among an estimator's own
FAILURE = "error"  # in the last report of a trial that has failed

_LOSS = "val_loss"
# Keras reports a metric under the spelling that it was compiled with, and its versions differ.
_KERAS_SPELLINGS = {
    "acc": "accuracy",
    "ce": "crossentropy",
    "kld": "kl_divergence",
    "mae": "mean_absolute_error",
    "mape": "mean_absolute_percentage_error",
    "mse": "mean_squared_error",
    "msle": "mean_squared_logarithmic_error",
}
# Tune, an epoch's statistics or the table of results has a use for each of these.
_TAKEN = (
    *("config", "date", "done", "hostname", "pid", "timestamp", "trial_id", "training_iteration"),
    *("epoch", "epochs", "best_epoch", "restarts", "seconds", "status", "loss", _LOSS, FAILURE),
)


@dataclass(frozen=True, kw_only=True)
class Goal:
    name: str
    mode: str
    epochs: int
    threshold: float | None
    scorer: Scorer | None  # None where the estimator's own statistics have the metric
    ends_at_nan: bool = False  # for a scheduler, which would never judge NaN to be poor

    @staticmethod
    def of(metric: Any, mode: Any, threshold: Any, epochs: Any, *, compiled: bool) -> Goal:
        """`compiled`: whether the model may bring metrics of its own."""
        scorer, usual = None, None
        if metric is None or metric in ("loss", _LOSS):
            name, usual = _LOSS, "min"
        elif isinstance(metric, str) and metric.lower() in FORMULAS:
            name = metric.lower()
            scorer, usual = Scorer(name), "max" if name in MAXIMISED else "min"
        elif callable(metric):
            if count_arguments(metric, "metric=", "y_true", "y_pred") < 2:
                raise ArgumentError(f"metric= takes a function of (y_true, y_pred), not {metric}.")
            name, scorer = getattr(unwrap_partial(metric), "__name__", ""), Scorer(metric)
            name = name if name.isidentifier() and name not in _TAKEN else "score"
        elif compiled and isinstance(metric, str) and mode is not None:
            name = metric.removeprefix("val_")
        else:
            hint = " For one that the model is compiled with, pass metric_mode= too."
            try:
                name = arguments.choice("metric", metric, FORMULAS)
            except ArgumentError as error:
                raise ArgumentError(f"{error}{hint if compiled else ''}") from None
        if mode is None and usual is None:
            raise ArgumentError("A function as metric= needs metric_mode='min' or 'max'.")
        if threshold is not None and (not isinstance(threshold, Real) or math.isnan(threshold)):
            raise ArgumentError(f"metric_threshold must be a number, not {threshold!r}.")
        return Goal(
            name=name,
            mode=arguments.choice("metric_mode", usual if mode is None else mode, ("min", "max")),
            epochs=arguments.count("epochs", epochs),
            threshold=None if threshold is None else float(threshold),
            scorer=scorer,
        )

    def judged(self, stats: dict[str, Any]) -> dict[str, Any]:
        """An epoch's statistics as Tune is to get them."""
        keys = (f"val_{SCORE}", f"val_{self.name.removeprefix('val_')}")
        alike = [key for key in stats if _spelled_out(key) == _spelled_out(keys[1])]
        if (key := next((key for key in (*keys, *alike) if key in stats), None)) is None:
            own = [name.removeprefix("val_") for name in stats if name.startswith("val_")]
            raise ArgumentError(
                f"The model is not compiled with the metric {self.name!r}. It has {own}, and "
                f"these need no compiling: {list(FORMULAS)}."
            )
        score, rest = stats[key], {name: v for name, v in stats.items() if name != keys[0]}
        is_done = self.is_reached(score, stats["epoch"]) or (self.ends_at_nan and math.isnan(score))
        return rest | {self.name: score, "done": is_done}

    def is_reached(self, score: float, epochs: int) -> bool:
        if epochs >= self.epochs or self.threshold is None:
            return epochs >= self.epochs
        return score == self.threshold or self.is_better(score, self.threshold)

    def is_better(self, score: float, than: float) -> bool:
        """NaN is worse than all else."""
        if math.isnan(than):
            return not math.isnan(score)
        return score < than if self.mode == "min" else score > than


def _spelled_out(key: str) -> str:
    """Returns the key with its last word written in full, as in `val_output_accuracy`."""
    prefix, _, last = key.rpartition("_")
    return f"{prefix}_{_KERAS_SPELLINGS.get(last.lower(), last)}"

"""The metric that a search optimises, and the rules for when a trial is complete."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from learn.creators import count_arguments, unwrap_partial
from learn.errors import ArgumentError
from orca.automl._metrics import FORMULAS, HIGHER_IS_BETTER, MetricScorer
from orca.learn import _arguments as arguments

# The name under which a trial's estimator computes the metric. Its statistics prefix it with val_.
SCORE_METRIC = "orca_score"
SCORE_KEY = f"val_{SCORE_METRIC}"
# A failed trial's last result has a summary of the error under this key.
ERROR_KEY = "error"

_LOSS_KEY = "val_loss"
# Keras reports a metric under its short or its long name, depending on its version and on how the
# model was compiled.
_KERAS_LONG_NAMES = {
    "acc": "accuracy",
    "ce": "crossentropy",
    "kld": "kl_divergence",
    "mae": "mean_absolute_error",
    "mape": "mean_absolute_percentage_error",
    "mse": "mean_squared_error",
    "msle": "mean_squared_logarithmic_error",
}
# Tune, an epoch's statistics or the table of results already use these keys. A metric function
# with one of these names is reported as "score" instead.
_RESERVED_KEYS = (
    *("config", "date", "done", "hostname", "pid", "timestamp", "trial_id", "training_iteration"),
    *("epoch", "epochs", "best_epoch", "restarts", "seconds", "status", "loss"),
    *(_LOSS_KEY, ERROR_KEY),
)


@dataclass(frozen=True, kw_only=True)
class Objective:
    """The validated `metric`, `metric_mode`, `metric_threshold` and `epochs` of a search."""

    name: str
    mode: str  # Either "min" or "max".
    epochs: int
    threshold: float | None
    scorer: MetricScorer | None  # It is None if the estimator already computes the metric.
    # This is set when there is a scheduler, because Tune's schedulers never rank NaN as poor.
    stop_on_nan: bool = False

    @staticmethod
    def of(
        metric: Any, mode: Any, threshold: Any, epochs: Any, *, has_compiled_metrics: bool
    ) -> Objective:
        """Validates the arguments. With `has_compiled_metrics`, any metric name may be valid."""
        scorer, default_mode = None, None
        if metric is None or metric in ("loss", _LOSS_KEY):
            name, default_mode = _LOSS_KEY, "min"
        elif isinstance(metric, str) and metric.lower() in FORMULAS:
            name = metric.lower()
            scorer, default_mode = MetricScorer(name), "max" if name in HIGHER_IS_BETTER else "min"
        elif callable(metric):
            if count_arguments(metric, "metric=", "y_true", "y_pred") < 2:
                raise ArgumentError(f"metric= takes a function of (y_true, y_pred), not {metric}.")
            name, scorer = getattr(unwrap_partial(metric), "__name__", ""), MetricScorer(metric)
            name = name if name.isidentifier() and name not in _RESERVED_KEYS else "score"
        elif has_compiled_metrics and isinstance(metric, str) and mode is not None:
            name = metric.removeprefix("val_")
        else:
            hint = " For one that the model is compiled with, pass metric_mode= too."
            try:
                name = arguments.choice("metric", metric, FORMULAS)
            except ArgumentError as error:
                raise ArgumentError(f"{error}{hint if has_compiled_metrics else ''}") from None
        mode = default_mode if mode is None else mode
        if mode is None:
            raise ArgumentError("A function as metric= needs metric_mode='min' or 'max'.")
        if threshold is not None and (not isinstance(threshold, Real) or math.isnan(threshold)):
            raise ArgumentError(f"metric_threshold must be a number, not {threshold!r}.")
        return Objective(
            name=name,
            mode=arguments.choice("metric_mode", mode, ("min", "max")),
            epochs=arguments.count("epochs", epochs),
            threshold=None if threshold is None else float(threshold),
            scorer=scorer,
        )

    def to_tune_result(self, stats: dict[str, Any]) -> dict[str, Any]:
        """Returns an epoch's statistics with the score under `name`, and Tune's "done" flag."""
        score = stats[self._score_key(stats)]
        is_done = self.completes_trial(score, stats["epoch"])
        is_done = is_done or (self.stop_on_nan and math.isnan(score))
        result = {key: value for key, value in stats.items() if key != SCORE_KEY}
        return result | {self.name: score, "done": is_done}

    def completes_trial(self, score: float, epochs: int) -> bool:
        """Returns whether a trial has run all its epochs or has reached the threshold."""
        if epochs >= self.epochs:
            return True
        if self.threshold is None:
            return False
        return score == self.threshold or self.is_better(score, self.threshold)

    def is_better(self, score: float, than: float) -> bool:
        """Compares two scores. NaN is worse than any number."""
        if math.isnan(than):
            return not math.isnan(score)
        return score < than if self.mode == "min" else score > than

    def _score_key(self, stats: dict[str, Any]) -> str:
        """Finds the metric in an epoch's statistics, preferring the exact spelling of its name."""
        exact = f"val_{self.name.removeprefix('val_')}"
        synonyms = [key for key in stats if _with_long_name(key) == _with_long_name(exact)]
        for key in (SCORE_KEY, exact, *synonyms):
            if key in stats:
                return key
        available = [key.removeprefix("val_") for key in stats if key.startswith("val_")]
        raise ArgumentError(
            f"The model is not compiled with the metric {self.name!r}. It has {available}, and "
            f"these need no compiling: {list(FORMULAS)}."
        )


def _with_long_name(key: str) -> str:
    """Expands the key's last word, so that `val_output_acc` becomes `val_output_accuracy`."""
    prefix, _, last = key.rpartition("_")
    return f"{prefix}_{_KERAS_LONG_NAMES.get(last.lower(), last)}"

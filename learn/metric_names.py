"""Decides what losses and metrics are called, and finds one by any of its other spellings.

Users see each under one name, in lower case, such as `loss` or `auc`. In the results of an epoch,
`val_` in front of a name means the validation data. `evaluate` uses the names without a prefix.

Workers and saved files keep the keys that each framework reports, such as `train_loss` or
`val_AUC`. Those are the "old keys" here. `Results` renames them wherever users get to see them.
"""

from __future__ import annotations

import copy
import re
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from typing import Any, Self

from learn.errors import ArgumentError

# The statistics of an epoch that are neither losses nor metrics.
COUNTS = ("epoch", "batch_count", "num_samples", "val_num_samples", "restarts")
TIMES = ("seconds", "rows_per_second", "data_wait_seconds")

_RENAMED = {"train_loss": "loss", "last_train_loss": "last_loss"}
_PREFIXES = {"train": "train", "val": "val", "validation": "val"}
# For each prefix of a wanted name, the prefixes of the keys that it may mean, the best first.
_MATCHING_PREFIXES = {"val": ("val",), "train": ("train", ""), "": ("", "train", "val")}
# Keras uses the short or the long name, depending on its version and on how it was compiled.
_LONG_NAMES = {
    "acc": "accuracy",
    "ce": "crossentropy",
    "kld": "kl_divergence",
    "lr": "learning_rate",
    "mae": "mean_absolute_error",
    "mape": "mean_absolute_percentage_error",
    "mse": "mean_squared_error",
    "msle": "mean_squared_logarithmic_error",
    "rmse": "root_mean_squared_error",
}
_WORDS_BY_MODE = {
    "min": "loss|mse|mae|error|entropy|divergence|poisson",
    "max": "acc|auc|auroc|f1|precision|recall",
}


class MetricNameError(ArgumentError):
    """A name such as `monitor=` matches none of the results of an epoch."""


class Results(dict[str, Any]):
    """A dict that lists each result under its one name, and also finds it by its old key."""

    def __init__(self, values: Any = (), old_keys: Mapping[str, str] | None = None) -> None:
        super().__init__(values)
        self.old_keys = dict(old_keys or {})  # the name that each old key stands for

    def __missing__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return self[self._name(key)]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(self._name(key))

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(self._name(key), value)

    def __delitem__(self, key: str) -> None:
        super().__delitem__(self._name(key))

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(self._name(key), *default)

    # dict's own versions of these would not call the methods above.
    get: Any = Mapping.get
    setdefault: Any = MutableMapping.setdefault
    update: Any = MutableMapping.update

    def copy(self) -> Self:
        return type(self)(self, self.old_keys)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(copy.deepcopy(dict(self), memo), self.old_keys)

    def __or__(self, other: Any) -> Self:  # type: ignore[override]
        return self.copy().__ior__(other)

    def __ior__(self, other: Any) -> Self:  # type: ignore[override]
        self.update(other)
        return self

    def __eq__(self, other: object) -> bool:
        return any(form == other for form in (dict(self), as_reported(self), with_old_keys(self)))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as an OrderedDict, which loads without orca, and also in torch's safe mode."""
        return OrderedDict, (), None, None, iter(with_old_keys(self).items())

    def _name(self, key: Any) -> Any:
        return self.old_keys.get(key, key)


def of_fit(reported: Mapping[str, Any]) -> Results:
    """Returns the statistics of an epoch or a step, or lists of those, under their names."""
    return _renamed(reported, "")


def of_torch_evaluation(reported: Mapping[str, Any]) -> Results:
    """Returns the results of torch's `evaluate`, whose old keys are `val_loss` and `AUC`."""
    return _renamed(reported, "val_")


def of_keras_evaluation(logs: Mapping[str, Any]) -> Results:
    """Returns the results of Keras's `evaluate`, whose old keys start with `validation_`."""
    results = _renamed({f"validation_{key}": value for key, value in logs.items()}, "validation_")
    if list(logs) == ["loss"]:  # BigDL Orca's key for the loss of a model without metrics.
        results.old_keys["results"] = "loss"
    return results


def _renamed(reported: Mapping[str, Any], prefix: str) -> Results:
    """Renames the keys. One keeps its spelling if another result already has its name."""
    values, old_keys = {}, {}
    for key, value in reported.items():
        name = _RENAMED.get(key, key.lower()).removeprefix(prefix) if isinstance(key, str) else key
        if name in reported or name in values:
            name = key
        else:
            old_keys[key] = name
        values[name] = value
    return Results(values, old_keys)


def as_reported(results: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a plain dict with the keys that the framework reported, for workers and files."""
    if not isinstance(results, Results):
        return dict(results)
    reported = {}
    for name, value in results.items():
        for key in [key for key, its in results.old_keys.items() if its == name] or [name]:
            reported[key] = value
    return reported


def with_old_keys(stats: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a plain dict with both spellings, for a store such as MLflow that has no aliases."""
    results = stats if isinstance(stats, Results) else of_fit(stats)
    return dict(results) | as_reported(results)


def scores_among(names: Iterable[str]) -> list[str]:
    """Returns the losses and metrics, without counts, times and values of an epoch's last step."""
    names = list(names)
    others = {*COUNTS, *TIMES, *(f"last_{name}" for name in names)}
    return [name for name in names if name not in others]


def split(name: str) -> tuple[str, str]:
    """Splits a name into the data that it names, which is "train", "val" or "", and the metric."""
    name = name.lower()
    if name == "results":
        return "val", "loss"
    prefix, _, rest = name.partition("_")
    return (_PREFIXES[prefix], rest) if rest and prefix in _PREFIXES else ("", name)


def find(wanted: str, keys: Collection[str]) -> str | None:
    """Returns the key that `wanted` means, or None if there is none.

    Case, underscores and Keras's abbreviations make no difference. A name without a prefix means
    the training data, unless the metric is measured only on the validation data.
    """
    if wanted in keys:
        return wanted
    prefix, metric = split(wanted)
    for matching_prefix in _MATCHING_PREFIXES[prefix]:
        metrics = {key: split(key)[1] for key in keys if split(key)[0] == matching_prefix}
        for spelling in (str, _long_spelling):
            for key, other in metrics.items():
                if spelling(other) == spelling(metric):
                    return key
    return None


def _long_spelling(metric: str) -> str:
    """Expands the last word, so that `output_acc` and `output_accuracy` become the same."""
    start, _, last = _RENAMED.get(metric, metric).rpartition("_")
    return (start + _LONG_NAMES.get(last, last)).replace("_", "")


def require(wanted: str, keys: Collection[str], argument: str) -> str:
    """Returns the key that `wanted` means, or raises with the names that there are.

    `argument` is how the error refers to the place where the user gave the name.
    """
    if (key := find(wanted, keys)) is not None:
        return key
    names = ", ".join(map(repr, scores_among(of_fit(dict.fromkeys(keys)))))
    has_validation = any(split(key)[0] == "val" for key in keys)
    if split(wanted)[0] == "val" and not has_validation:
        problem = "which needs validation data, and there is none. Pass validation_data= to fit"
    else:
        problem = "but training reports nothing of that name. Add it to the model's metrics"
        problem += "" if has_validation else " and pass validation_data= to fit"
    raise MetricNameError(f"{argument} is {wanted!r}, {problem}, or use one of these: {names}.")


def mode_of(name: str) -> str | None:
    """Returns "min" if a lower value is better, "max" if a higher one is, or None if unclear."""
    modes = [mode for mode, words in _WORDS_BY_MODE.items() if re.search(words, split(name)[1])]
    return modes[0] if len(modes) == 1 else None

"""The statistics of an estimator's epochs, as a table and as groups of curves."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from learn.errors import ArgumentError

_COUNTS = ("batch_count", "num_samples", "val_num_samples", "restarts")
_TIMES = ("seconds", "rows_per_second", "data_wait_seconds")

Panels = dict[str, dict[str, str]]  # by title, the column of each curve by its label


def scores_among(names: Iterable[str]) -> list[str]:
    """Losses and metrics, without counts, times and the values of an epoch's last step."""
    names = list(names)
    others = {"epoch", *_COUNTS, *_TIMES, *(f"last_{name}" for name in names)}
    return [name for name in names if name not in others]


def frame(history: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    if not history:
        return pd.DataFrame(index=pd.Index([], dtype="int64", name="epoch"))
    table = pd.DataFrame(list(history))
    # Keras's are stored as floats.
    counts = [n for n in ("epoch", *_COUNTS) if n in table and (table[n] % 1 == 0).all()]
    table = table.astype(dict.fromkeys(counts, "int64")).set_index("epoch")
    return table[list(dict.fromkeys([*scores_among(table), *table]))]


def panels(table: pd.DataFrame, metrics: str | Sequence[str] | None) -> Panels:
    """A score of the training data shares its panel with that of the validation data."""
    if table.empty:
        raise ArgumentError("There is no history to plot: no epoch has finished. Call fit first.")
    found: Panels = {}
    for name in table:
        title = _title(name)
        label = "validation" if name.startswith("val_") else "training"
        curves = found.setdefault(title, {})
        curves[name if label in curves else label] = name
    if metrics is None:
        metrics = scores_among(table)
    asked: list[Any] = list(metrics) if isinstance(metrics, list | tuple) else [metrics]
    if not asked or not all(isinstance(name, str) and _title(name) in found for name in asked):
        raise ArgumentError(
            f"metrics= takes one or more of {', '.join(map(repr, found))}, not {metrics!r}."
        )
    return {_title(name): found[_title(name)] for name in asked}


def _title(name: str) -> str:
    return name.removeprefix("val_" if name.startswith("val_") else "train_").lower()

"""Turns the statistics of an estimator's epochs into a table, and groups its columns for plots."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from learn.errors import ArgumentError

_COUNTS = ("batch_count", "num_samples", "val_num_samples", "restarts")
_TIMES = ("seconds", "rows_per_second", "data_wait_seconds")

# The table's column for each curve of a plot, as panels[title][curve's label].
Panels = dict[str, dict[str, str]]


def scores_among(names: Iterable[str]) -> list[str]:
    """Returns the losses and metrics, without counts, times and values of an epoch's last step."""
    names = list(names)
    others = {"epoch", *_COUNTS, *_TIMES, *(f"last_{name}" for name in names)}
    return [name for name in names if name not in others]


def frame(history: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """Returns a table with a row for each epoch, and with the losses and metrics first."""
    if not history:
        return pd.DataFrame(index=pd.Index([], dtype="int64", name="epoch"))
    table = pd.DataFrame(list(history))
    # Keras stores its counts as floats.
    counts = [n for n in ("epoch", *_COUNTS) if n in table and (table[n] % 1 == 0).all()]
    table = table.astype(dict.fromkeys(counts, "int64")).set_index("epoch")
    return table[list(dict.fromkeys([*scores_among(table), *table]))]


def panels(table: pd.DataFrame, metrics: str | Sequence[str] | None) -> Panels:
    """Returns the panels that `metrics` names. A score's training and validation share a panel."""
    if table.empty:
        raise ArgumentError("There is no history to plot: no epoch has finished. Call fit first.")
    available: Panels = {}
    for name in table:
        title = _title(name)
        label = "validation" if name.startswith("val_") else "training"
        curves = available.setdefault(title, {})
        curves[name if label in curves else label] = name
    if metrics is None:
        metrics = scores_among(table)
    wanted: list[Any] = list(metrics) if isinstance(metrics, list | tuple) else [metrics]
    if not wanted or not all(
        isinstance(name, str) and _title(name) in available for name in wanted
    ):
        raise ArgumentError(
            f"metrics= takes one or more of {', '.join(map(repr, available))}, not {metrics!r}."
        )
    return {_title(name): available[_title(name)] for name in wanted}


def _title(name: str) -> str:
    return name.removeprefix("val_" if name.startswith("val_") else "train_").lower()

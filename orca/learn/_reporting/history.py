"""Turns the statistics of an estimator's epochs into a table, and groups its columns for plots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from learn import metric_names
from learn.errors import ArgumentError
from learn.metric_names import scores_among
from orca.learn._reporting.results_frame import ResultsFrame

# The table's column for each curve of a plot, as panels[title][curve's label].
Panels = dict[str, dict[str, str]]


def frame(history: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """Returns a table with a row for each epoch, and with the losses and metrics first."""
    if not history:
        return pd.DataFrame(index=pd.Index([], dtype="int64", name="epoch"))
    epochs = list(map(metric_names.of_fit, history))
    table = pd.DataFrame([epoch.by_name() for epoch in epochs])
    # Keras stores its counts as floats.
    counts = [n for n in metric_names.COUNTS if n in table and (table[n] % 1 == 0).all()]
    table = table.astype(dict.fromkeys(counts, "int64")).set_index("epoch")
    old_keys = {key: name for epoch in epochs for key, name in epoch.old_keys.items()}
    return ResultsFrame.of(table[list(dict.fromkeys([*scores_among(table), *table]))], old_keys)


def panels(table: pd.DataFrame, metrics: str | Sequence[str] | None) -> Panels:
    """Returns the panels that `metrics` names. A score's training and validation share a panel."""
    if table.empty:
        raise ArgumentError(
            "There is no history to plot, because no epoch has finished. Call fit first."
        )
    available: Panels = {}
    for name in table:
        data, title = metric_names.split(name)
        label = "validation" if data == "val" else "training"
        curves = available.setdefault(title, {})
        curves[name if label in curves else label] = name
    if metrics is None:
        metrics = scores_among(table)
    wanted: list[Any] = list(metrics) if isinstance(metrics, list | tuple) else [metrics]
    titles = [metric_names.find(metric_names.split(str(name))[1], available) for name in wanted]
    if not titles or None in titles:
        raise ArgumentError(
            f"metrics= takes one or more of {', '.join(map(repr, available))}, not {metrics!r}."
        )
    return {title: available[title] for title in titles if title}

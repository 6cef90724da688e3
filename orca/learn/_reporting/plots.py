"""Draws a training history. This is the only module that needs matplotlib."""

from __future__ import annotations

from typing import Any

import pandas as pd
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from orca.learn._reporting.history import Panels

_COLUMNS = 3
_COLOURS = {"training": "C0", "validation": "C1"}


class HistoryFigure(Figure):
    """The figure that `plot_history` returns."""

    def _repr_mimebundle_(self, **_: Any) -> None:
        """Closes the figure when a notebook shows it, or the notebook would show it twice."""
        if "inline" in pyplot.get_backend():
            pyplot.close(self)


def draw(table: pd.DataFrame, panels: Panels) -> Figure:
    rows, columns = -(-len(panels) // _COLUMNS), min(len(panels), _COLUMNS)
    size = (4 * columns, 3 * rows)
    figure = pyplot.figure(FigureClass=HistoryFigure, figsize=size, layout="constrained")
    for number, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        for label, name in curves.items():
            values = table[name].dropna()  # not every epoch validates
            colour = _COLOURS.get(label, "C2")
            axes.plot(values.index, values.to_numpy(), ".-", label=label, color=colour)
        axes.set_title(title, parse_math=False)
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
    return figure

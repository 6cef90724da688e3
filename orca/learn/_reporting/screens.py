"""Draws a live progress bar, in a notebook's cell or on a terminal's last line."""

from __future__ import annotations

import sys
from contextlib import suppress
from dataclasses import dataclass
from html import escape
from typing import Any, Protocol

from tqdm import tqdm

from ray_context.summary_table import NO_MATH_CLASSES

_WIDTH = 16  # of the bar, in characters
# The text must not wrap, or the rest of the page would jump whenever its length changes.
_ONE_LINE = "; white-space: nowrap; overflow: hidden; text-overflow: ellipsis"


@dataclass(frozen=True)
class Status:
    """What the bar shows at one moment, such as "epoch 2/5", 0.3 and the speed and the loss."""

    stage: str
    fraction: float | None = None  # the finished part, or None if the end is not known
    facts: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.stage}: {', '.join(self.facts)}" if self.facts else self.stage


class Screen(Protocol):
    """A place where a bar can be drawn again and again."""

    def draw(self, status: Status) -> None: ...

    def close(self, status: Status) -> None:
        """Draws the last frame, which stays on the screen."""


def screen_for(bar: bool | None) -> Screen | None:
    """Returns where to draw a bar, or None for no bar.

    With `bar=None`, only a notebook gets one. Output that goes to a file or a pipe never does.
    """
    if bar is not False and _in_notebook():
        return NotebookCell()
    with suppress(AttributeError, ValueError):  # stderr may be a logger's stand-in, or closed
        return Terminal() if bar and sys.stderr.isatty() else None
    return None


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class NotebookCell:
    """Draws the bar as one HTML output that each frame replaces.

    Unlike a widget, it needs no extension, and a saved notebook still shows it.
    """

    def __init__(self) -> None:
        self._output: Any = None

    def draw(self, status: Status, style: str = _ONE_LINE) -> None:
        from IPython.display import display

        value = "" if status.fraction is None else f' value="{status.fraction:.3f}"'
        html = (
            f'<div class="{NO_MATH_CLASSES}" style="font-variant-numeric: tabular-nums{style}">'
            f'<progress{value} max="1" style="width: 12em; vertical-align: middle"></progress> '
            f"<b>{escape(status.stage)}</b> &nbsp; {escape(' · '.join(status.facts))}</div>"
        )
        forms = {"text/html": html, "text/plain": str(status)}
        if self._output is None:
            self._output = display(forms, raw=True, display_id=True)
        else:
            self._output.update(forms, raw=True)

    def close(self, status: Status) -> None:
        self.draw(status, style="")


class Terminal:
    """Draws the bar with tqdm, which keeps it below the lines that the workers print."""

    def __init__(self) -> None:
        layout = f"|{{bar:{_WIDTH}}}| {{desc}}"
        self._bar = tqdm(total=1, file=sys.stderr, bar_format=layout, dynamic_ncols=True)

    def draw(self, status: Status) -> None:
        self._bar.n = status.fraction or 0
        self._bar.set_description_str(str(status))

    def close(self, status: Status) -> None:
        self.draw(status)
        self._bar.close()

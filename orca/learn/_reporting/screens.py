"""Where a live bar is drawn: in a notebook's cell, or on a terminal's last line."""

from __future__ import annotations

import sys
from contextlib import suppress
from dataclasses import dataclass
from html import escape
from typing import Any, Protocol

from tqdm import tqdm

from ray_context.summary_table import NO_MATH_CLASSES

_WIDTH = 16  # of the bar, in characters
# Text that wrapped in some frames only would shake the rest of the page.
_ONE_LINE = "; white-space: nowrap; overflow: hidden; text-overflow: ellipsis"


@dataclass(frozen=True)
class Status:
    """What the bar says at one moment."""

    stage: str
    fraction: float | None = None  # None where the end is not known
    facts: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.stage}: {', '.join(self.facts)}" if self.facts else self.stage


class Screen(Protocol):
    def draw(self, status: Status) -> None: ...

    def close(self, status: Status) -> None:
        """Draws the frame that stays."""


def screen_for(bar: bool | None) -> Screen | None:
    """With None, a notebook has a bar and a terminal has not. A log file never has."""
    if bar is not False and _in_notebook():
        return Cell()
    with suppress(AttributeError, ValueError):  # stderr may be a logger's stand-in, or closed
        return Terminal() if bar and sys.stderr.isatty() else None
    return None


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class Cell:
    """One output that is replaced. Unlike a widget it needs no extension, and a saved notebook
    shows it.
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
    """Through tqdm, which moves the bar out of the way of workers' prints."""

    def __init__(self) -> None:
        layout = f"|{{bar:{_WIDTH}}}| {{desc}}"
        self._bar = tqdm(total=1, file=sys.stderr, bar_format=layout, dynamic_ncols=True)

    def draw(self, status: Status) -> None:
        self._bar.n = status.fraction or 0
        self._bar.set_description_str(str(status))

    def close(self, status: Status) -> None:
        self.draw(status)
        self._bar.close()

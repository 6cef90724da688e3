"""A small table of facts that an object shows as its repr, in text or in a notebook's HTML."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from html import escape

# The CSS classes that stop a notebook from rendering text between dollar signs as a formula.
NO_MATH_CLASSES = "tex2jax_ignore mathjax_ignore"

_ALIGN_LEFT = 'style="text-align: left"'


@dataclass(frozen=True)
class SummaryTable:
    title: str
    rows: Mapping[str, str]
    links: Mapping[str, str] = field(default_factory=dict)  # more rows, whose values are URLs

    def __str__(self) -> str:
        facts = "; ".join(f"{name}: {text}" for name, text in {**self.rows, **self.links}.items())
        return f"<{self.title} ({facts})>"

    def html(self) -> str:
        cells = {name: escape(text) for name, text in self.rows.items()}
        cells |= {name: _link(address) for name, address in self.links.items()}
        body = "".join(
            f"<tr><th {_ALIGN_LEFT}>{escape(name)}</th><td {_ALIGN_LEFT}>{cell}</td></tr>"
            for name, cell in cells.items()
        )
        head = f'<tr><th colspan="2" {_ALIGN_LEFT}>{escape(self.title)}</th></tr>'
        return (
            f'<table class="{NO_MATH_CLASSES}"><thead>{head}</thead><tbody>{body}</tbody></table>'
        )


def pluralize(number: int, noun: str) -> str:
    """Returns the number with its noun, such as "1 worker" or "1,024 rows"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _link(address: str) -> str:
    text = escape(address)
    if not address.startswith(("http://", "https://")):
        return text
    return f'<a href="{text}" target="_blank" rel="noopener">{text}</a>'

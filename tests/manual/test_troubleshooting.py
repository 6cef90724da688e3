"""Each message that the troubleshooting page quotes is one that the source has."""

import ast
import re
from functools import cache

import pytest

from tests.manual.pages import ROOT

QUOTES = re.findall(r"^> (.+)", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)


@cache
def messages():
    """Returns the source's strings, except docstrings, with … for each field of an f-string."""
    found = []
    for package in ("orca", "learn", "ray_context"):
        for file in (ROOT / package).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(file.read_text())))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            for node in nodes:
                if isinstance(node, ast.JoinedStr | ast.Constant) and node not in docstrings:
                    parts = getattr(node, "values", [node])
                    texts = (str(p.value) if isinstance(p, ast.Constant) else "…" for p in parts)
                    found.append("".join(texts))
    return found


def test_the_page_quotes_messages():
    assert QUOTES


@pytest.mark.parametrize("quote", QUOTES)
def test_the_message_is_in_the_source(quote):
    parts = [part.strip() for part in quote.strip("… ").split("…")]
    pattern = re.compile(".+".join(map(re.escape, parts)))
    assert any(map(pattern.search, messages())), "Reword the quote in docs/troubleshooting.md."

"""Each message that the page quotes is one that the source has."""

import ast
import re
from functools import cache

import pytest

from tests.manual.pages import ROOT

ROWS = re.findall(r"^\| (.+?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)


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


@pytest.mark.parametrize("cell", [cell for cell in ROWS if cell != "Message"])
def test_the_message_is_in_the_source(cell):
    pattern = re.compile(".+".join(map(re.escape, cell.strip("`").split("…"))))
    assert any(map(pattern.search, messages()))

"""docs/api.md is what the docstrings say now."""

from pathlib import Path

from tests.manual import reference

LISTED = Path(__file__).with_name("undocumented.txt")


def test_the_page_is_current():
    is_current = reference.PAGE.read_text() == reference.page()
    assert is_current, f"Run `{reference.COMMAND}`."


def test_each_public_name_has_a_docstring_or_is_listed():
    listed = {line for line in LISTED.read_text().splitlines() if line and line[0] != "#"}
    bare = {entry.path for entry in reference.entries() if not entry.doc}
    assert not bare - listed, "Give these a docstring."
    assert not listed - bare, f"Take these out of {LISTED.name}."

"""Links lead somewhere, and no block escapes the tests."""

import re
from collections import Counter

import pytest

from tests.manual.pages import PAGES, ROOT, blocks, name, prose


def links(page):
    text = re.sub(r"`[^`\n]*`", "code", prose(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in link]


def anchors(page):
    """Returns the anchors that GitHub makes from the page's headings."""
    seen, found = Counter(), set()
    for heading in re.findall(r"^#+ (.+)", prose(page), re.MULTILINE):
        anchor = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return found


def broken_links(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_and_anchors_resolve(page):
    assert not list(broken_links(page))


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# The `x=`\n```sh\n# y\n```\n[`a`](#the-x) [b](a.md#y) [c](b.md) `d[0](e)`")
    assert list(broken_links(page)) == ["a.md#y", "b.md"]


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert not set(PAGES[1:]) - listed


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_every_block_is_of_a_kind_that_the_tests_know(page):
    assert {block.language for block in blocks(page)} <= {"python", "sh", "text"}
    rest = re.sub(r"(?<!`)`[^`\n]+`(?!`)", "", prose(page))
    assert not re.search("```|~~~|<!-- not run", rest), "a fence or a comment is astray"

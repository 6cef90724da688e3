"""The manual's pages, and their code blocks."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]

_BLOCK = re.compile(
    r"(?:^ *<!-- not run: (?P<reason>[^\n]+?) -->\s*?\n)?"
    r"^(?P<indent> *)(?P<fence>```+)(?P<language>[^\n]*)\n(?P<code>.*?)^(?P=indent)(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True)
class Block:
    page: Path
    line: int  # of its first line of code
    language: str
    code: str
    reason: str | None  # why it is not run

    def __str__(self):
        return f"{name(self.page)}:{self.line}"

    @property
    def placed(self):
        """The code at its own line number, so that a traceback points into the page."""
        return "\n" * (self.line - 1) + self.code


def blocks(page):
    text = page.read_text()
    return [
        Block(
            page,
            text.count("\n", 0, found.start("code")) + 1,
            found["language"].strip(),
            re.sub(f"(?m)^{found['indent']}", "", found["code"]),
            found["reason"],
        )
        for found in _BLOCK.finditer(text)
    ]


def all_blocks(language):
    return [block for page in PAGES for block in blocks(page) if block.language == language]


def prose(page):
    return _BLOCK.sub("", page.read_text())


def name(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")

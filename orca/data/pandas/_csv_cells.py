"""Tells column names from values, by the values below them."""

from __future__ import annotations

import re
from collections.abc import Collection
from itertools import pairwise

NUMBER = re.compile(r"\s*[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?\s*")
_DATE = re.compile(r"\s*\d{1,4}([-/.])\d\d?\1\d{1,4}([T ]\d\d?:.*)?\s*")
_YEAR = re.compile(r"\s*(1[89]|2[01])\d\d(\.0)?\s*")
_DIGIT = re.compile(r"\s*\d\s*")
_GAPS = frozenset(("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", "inf", "-inf"))


def is_word(cell: str) -> bool:
    return not (_is_gap(cell) or NUMBER.fullmatch(cell) or _DATE.fullmatch(cell))


def typed_places(header: list[str], rows: list[list[str]], gaps: Collection[str] = ()) -> list[int]:
    """The columns that hold only numbers and dates, so that a word there is no value."""
    columns = ([cell for cell in own if cell not in gaps] for own in _columns(header, rows))
    return [place for place, own in enumerate(columns) if own and not any(map(is_word, own))]


def heads(header: list[str], rows: list[list[str]]) -> bool:
    """Whether it has a word above a column of numbers or dates."""
    return any(is_word(header[place]) for place in typed_places(header, rows))


def looks_like_data(header: list[str], rows: list[list[str]]) -> bool:
    columns = list(zip(header, _columns(header, rows), strict=True))
    numbered = [(name, own) for name, own in columns if NUMBER.fullmatch(name)]
    numbers = [name for name, _ in numbered]
    counts_up = numbers == list(map(str, range(len(numbers))))
    if numbers and counts_up and all(name in numbers or not name for name in header):
        return False  # pandas' own names
    recurs = any(is_word(name) and name in own for name, own in columns)
    if len(numbers) == len(header) or (numbers and recurs and not counts_up):
        return True
    if heads(header, rows):
        return False
    if any(
        _DATE.fullmatch(name) and own and all(map(_DATE.fullmatch, own)) for name, own in columns
    ):
        return True
    below = [cell for _, own in numbered for cell in own]
    if not numbers or 2 * sum(map(is_word, below)) > len(below):
        return False
    if all(map(_YEAR.fullmatch, numbers)):
        return bool(below) and all(map(_YEAR.fullmatch, below))
    return not _is_series(numbers, below)


def _is_series(numbers: list[str], below: list[str]) -> bool:
    """Numbered columns, such as 1,2,3 or 10,20,30. Two digits above digits may be chance."""
    if not all(name.strip().isdecimal() for name in numbers):
        return False
    steps = {int(after) - int(before) for before, after in pairwise(numbers)}
    if len(numbers) == 2:
        return steps == {1} and int(numbers[0]) < 2 and not all(map(_DIGIT.fullmatch, below))
    return len(steps) == 1 and min(steps) > 0


def _columns(header: list[str], rows: list[list[str]]) -> list[list[str]]:
    rows = [row for row in rows if row != header]
    return [
        [row[place] for row in rows if place < len(row) and not _is_gap(row[place])]
        for place in range(len(header))
    ]


def _is_gap(cell: str) -> bool:
    return cell.strip().lower() in _GAPS

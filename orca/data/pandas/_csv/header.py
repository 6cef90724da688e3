"""Tells a row of column names from a row of values, by comparing it with the rows below it."""

from __future__ import annotations

import re
from collections.abc import Collection
from itertools import pairwise

NUMBER = re.compile(r"\s*[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?\s*")
_DATE = re.compile(r"\s*\d{1,4}([-/.])\d\d?\1\d{1,4}([T ]\d\d?:.*)?\s*")
_YEAR = re.compile(r"\s*(1[89]|2[01])\d\d(\.0)?\s*")
_DIGIT = re.compile(r"\s*\d\s*")
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", "inf", "-inf"}


def is_word(cell: str) -> bool:
    """Returns whether a cell is neither a number, a date nor a missing value."""
    return not (_is_missing(cell) or NUMBER.fullmatch(cell) or _DATE.fullmatch(cell))


def typed_positions(
    header: list[str], rows: list[list[str]], na_values: Collection[str] = ()
) -> list[int]:
    """Returns the positions of the columns that hold only numbers and dates."""
    columns = ([c for c in cells if c not in na_values] for cells in _columns(header, rows))
    return [n for n, cells in enumerate(columns) if cells and not any(map(is_word, cells))]


def has_word_above_numbers(row: list[str], rows_below: list[list[str]]) -> bool:
    return any(is_word(row[position]) for position in typed_positions(row, rows_below))


def looks_like_data(header: list[str], rows: list[list[str]]) -> bool:
    columns = list(zip(header, _columns(header, rows), strict=True))
    numbers = [name for name in header if NUMBER.fullmatch(name)]
    counts_from_zero = numbers == list(map(str, range(len(numbers))))
    if numbers and counts_from_zero and all(name in numbers or not name for name in header):
        return False  # These are the names that pandas gives to unnamed columns.
    word_recurs_below = any(is_word(name) and name in cells for name, cells in columns)
    if len(numbers) == len(header) or (numbers and word_recurs_below and not counts_from_zero):
        return True
    if has_word_above_numbers(header, rows):
        return False
    if any(cells and all(map(_DATE.fullmatch, [name, *cells])) for name, cells in columns):
        return True
    below_numbers = [cell for name, cells in columns if NUMBER.fullmatch(name) for cell in cells]
    if not numbers or 2 * sum(map(is_word, below_numbers)) > len(below_numbers):
        return False
    if all(map(_YEAR.fullmatch, numbers)):
        return bool(below_numbers) and all(map(_YEAR.fullmatch, below_numbers))
    return not _are_column_numbers(numbers, below_numbers)


def _are_column_numbers(numbers: list[str], cells_below: list[str]) -> bool:
    """Returns whether the numbers rise in even steps, like 1,2,3 or 10,20,30."""
    if not all(number.strip().isdecimal() for number in numbers):
        return False
    steps = {int(after) - int(before) for before, after in pairwise(numbers)}
    if len(numbers) == 2:  # Two rising digits above other digits may be chance.
        return steps == {1} and int(numbers[0]) < 2 and not all(map(_DIGIT.fullmatch, cells_below))
    return len(steps) == 1 and min(steps) > 0


def _columns(header: list[str], rows: list[list[str]]) -> list[list[str]]:
    """Returns the cells of each column, without missing values and repeats of the header."""
    rows = [row for row in rows if row != header]
    return [
        [row[position] for row in rows if position < len(row) and not _is_missing(row[position])]
        for position in range(len(header))
    ]


def _is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING

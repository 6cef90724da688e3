"""Refuses a column of numbers that is about to be read as text."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pandas as pd

from learn.errors import DataError

_NUMBER = r"\s*[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?\s*"

_AMOUNT = rf"\s*-?[$€£¥]{_NUMBER}|{_NUMBER}[%$€£¥]\s*"
# Letters and digits, as in the ticket numbers "PC 17599" and "A/5 21171", but not "5k" or "5 km/h".
_CODE = re.compile(
    rf"(?!{_NUMBER}[A-Za-z][A-Za-z ./]*$)(?=.*[A-Za-z])(?=.*[0-9])[A-Za-z0-9][A-Za-z0-9 ./_-]*"
)
# Marks of missing data: punctuation alone, a spreadsheet's error, or one of the usual words.
_GAP = re.compile(r"[\W_]*(|#[a-z].*|n\W?[ad]|nan|null|none|nil|missing|unknown)\W*|\\N", re.I)
_MOST_CATEGORIES = 10
_DISTINCT_KEPT = 16  # more than that, since "1" and "1.0" are one category
_ENOUGH_CODES = 5  # fewer different ones may be typing errors among numbers
_SPACES = "[ \xa0\u202f]"
# By the arguments that read them. Only the first two can both fit: "1,234".
_SPELLINGS = {
    arguments: re.compile(
        rf"\s*[+-]?(\d*|[1-9]\d{{0,2}}({group}\d{{3}})+)({point}\d+)?([eE][+-]?\d+)?\s*", re.ASCII
    )
    for arguments, point, group in [
        ("decimal=','", ",", "(?!)"),
        ("thousands=','", r"\.", ","),
        ("decimal=',', thousands='.'", ",", r"\."),
        ("thousands=' '", r"\.", _SPACES),
        ("decimal=',', thousands=' '", ",", _SPACES),
        ('thousands="\'"', r"\.", "'"),
    ]
}


@dataclass(frozen=True, kw_only=True)
class Words:
    """A column that one piece has as text."""

    numbers: int
    others: int
    amounts: int  # of the others, such as $5 and 5%
    codes: frozenset[str]  # the first few different ones
    distinct: frozenset[float | str]  # the first different values, with numbers parsed
    example: str  # of the others, if there are any
    spellings: tuple[str, ...]  # under which all of it is numbers

    @staticmethod
    def of(values: pd.Series) -> Words:
        others = values[~values.str.fullmatch(_NUMBER).astype(bool)]
        return Words(
            numbers=len(values) - len(others),
            others=len(others),
            amounts=int(others.str.fullmatch(_AMOUNT).sum()),
            codes=frozenset(islice(filter(_CODE.fullmatch, others.unique()), _ENOUGH_CODES)),
            distinct=frozenset(
                float(text) if re.fullmatch(_NUMBER, text) else text[:40]
                for text in distinct(values)
            ),
            example=(others if len(others) else values).iloc[0][:40],
            spellings=tuple(
                a for a, form in _SPELLINGS.items() if all(map(form.fullmatch, values))
            ),
        )


def distinct(values: pd.Series) -> frozenset[Any]:
    """Returns the first different values. Most columns have enough of them in their first rows."""
    found = values.iloc[:1000].unique()
    if len(found) < _DISTINCT_KEPT:
        found = values.unique()
    return frozenset(found[:_DISTINCT_KEPT].tolist())


def judge(name: Any, pieces: list[Words], numbers: int, distinct_numbers: set[float]) -> None:
    """Raises if a column of text is probably meant as numbers.

    `numbers` and `distinct_numbers` describe its values in the pieces that were parsed as numbers.
    """
    if not pieces:
        return
    example = next((piece for piece in pieces if piece.others), pieces[0]).example
    others = sum(piece.others for piece in pieces)
    fitting = [a for a in _SPELLINGS if all(a in piece.spellings for piece in pieces)]
    keep = f"dtype={{{name!r}: str}}"
    if fitting and others and re.search(r"\d\D\d", example):
        plain = [arguments for arguments in fitting if arguments in list(_SPELLINGS)[:2]]
        raise DataError(
            f"Column {name!r} holds numbers such as {example!r}, which would be read as text. "
            f"Pass {' or '.join(plain or fitting[:1])}, or {keep} to keep the text."
        )
    numbers += sum(piece.numbers for piece in pieces)
    amounts = sum(piece.amounts for piece in pieces)
    holds_codes = len({code for piece in pieces for code in piece.codes}) >= _ENOUGH_CODES
    values = {*distinct_numbers, *(value for piece in pieces for value in piece.distinct)}
    words = sorted(value for value in values if isinstance(value, str))
    gaps = list(filter(_GAP.fullmatch, words))
    # Categories such as 0, 1, 2 and 3+ are few, and recur, unlike a typing error or a total.
    are_categories = len(values) <= _MOST_CATEGORIES and others > len(words)
    if holds_codes or (are_categories and not (gaps or amounts or name in words)):
        return
    if example and numbers + amounts > others - amounts:
        example = gaps[0] if gaps else example
        raise DataError(
            f"Column {name!r} is mostly numbers, but would be read as text because of values "
            f"such as {example!r}. If that marks a gap, pass na_values=[{example!r}]. If it "
            f"is a number, check decimal, or pass converters={{{name!r}: function}}. For a row of "
            f"units or totals, pass skiprows=[1] or skipfooter=1. If it is text, pass {keep}."
        )

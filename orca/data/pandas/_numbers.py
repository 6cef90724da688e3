"""Notices a column of numbers that is about to be read as text."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass
from typing import Any

import pandas as pd

from learn.errors import DataError

_NUMBER = r"\s*[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?\s*"

_AMOUNT = rf"\s*-?[$€£¥]{_NUMBER}|{_NUMBER}[%$€£¥]\s*"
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
    example: str  # of the others, if there are any
    spellings: tuple[str, ...]  # under which all of it is numbers

    @staticmethod
    def of(values: pd.Series) -> Words:
        others = values[~values.str.fullmatch(_NUMBER).astype(bool)]
        return Words(
            numbers=len(values) - len(others),
            others=len(others),
            amounts=int(others.str.fullmatch(_AMOUNT).sum()),
            example=(others if len(others) else values).iloc[0][:40],
            spellings=tuple(
                a for a, form in _SPELLINGS.items() if all(map(form.fullmatch, values))
            ),
        )


def judge(name: Any, pieces: list[Words], numbers: int) -> None:
    """`numbers` counts the values of the other pieces. Codes mix digits and words, so it warns."""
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
    if example and numbers + amounts > others - amounts:
        warnings.warn(
            f"Column {name!r} is read as text, though most of it looks like numbers, because of "
            f"values such as {example!r}. If that marks a gap, pass na_values=[{example!r}]. If it "
            f"is a number, check decimal, or pass converters={{{name!r}: function}}. For a row of "
            f"units or totals, pass skiprows=[1] or skipfooter=1. If it is text, pass {keep}.",
            stacklevel=6,  # the reader's caller
        )

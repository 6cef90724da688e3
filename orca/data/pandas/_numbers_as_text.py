"""Refuses a column that is meant to be numbers but that pandas has read as text."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, NamedTuple

import pandas as pd

from learn.errors import DataError

_NUMBER = r"\s*[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?\s*"
# An amount is a number with a currency or a percent sign, or a negative one as accounts and
# typesetters write it: in brackets, with a minus after it, or with Unicode's minus sign.
_AMOUNT = re.compile(rf"\s*(-?[$€£¥]|\u2212){_NUMBER}|{_NUMBER}[%$€£¥-]\s*|\s*\({_NUMBER}\)\s*")
# A code has letters and digits, like the ticket number "PC 17599", but unlike "5k" or "5 km/h".
_CODE = re.compile(
    rf"(?!{_NUMBER}[A-Za-z][A-Za-z ./]*$)(?=.*[A-Za-z])(?=.*[0-9])[A-Za-z0-9][A-Za-z0-9 ./_-]*"
)
# Missing data is marked by punctuation alone, a spreadsheet's error, or one of the usual words.
_MISSING = re.compile(r"[\W_]*(|#[a-z].*|n\W?[ad]|nan|null|none|nil|missing|unknown)\W*|\\N", re.I)
_SPACES = "[ \xa0\u202f]"
# The patterns of numbers, by the arguments that read them. Only the first two overlap: "1,234".
_NUMBER_FORMATS = {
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
_MAX_CATEGORIES = 10
_MIN_CODES = 5  # Fewer distinct codes may be typing errors among numbers.
_SAMPLE_ROWS = 1000
_MAX_DISTINCT = 50


class TextStats(NamedTuple):
    """Describes one chunk's column of text. A word is any value that is not a number."""

    first: str
    num_numbers: int
    num_words: int
    has_only_integers: bool
    # The first few distinct numbers and words, the words with how often each occurs.
    numbers: list[str]
    words: dict[str, int]

    @staticmethod
    def of(values: pd.Series) -> TextStats:
        # Ordinary text has no number even in a sample, and then the sample stands for all of it.
        # The first rows are tested too, because a word may recur at the sample's own interval.
        sample = values.iloc[:: len(values) // _SAMPLE_ROWS + 1]
        has_number = any(part.str.fullmatch(_NUMBER).any() for part in (sample, values.iloc[:100]))
        counts = (values if has_number else sample).value_counts(sort=False)
        is_number = pd.Series(counts.index).str.fullmatch(_NUMBER).to_numpy(bool)
        numbers, words = counts[is_number], counts[~is_number]
        return TextStats(
            first=values.iloc[0][:200],
            num_numbers=int(numbers.sum()),
            num_words=len(values) - int(numbers.sum()),
            has_only_integers=words.empty and not numbers.index.str.contains("[.eE]").any(),
            numbers=list(numbers.index[:_MAX_DISTINCT]),
            words={word[:40]: count for word, count in words.iloc[:_MAX_DISTINCT].items()},
        )


def check_not_numbers(name: Any, chunks: list[TextStats]) -> None:
    """Raises a DataError that names the remedy if the column is probably meant to be numbers."""
    if all(chunk.has_only_integers for chunk in chunks):
        return  # Integers are text only if no integer dtype holds them all, and text is exact.
    numbers = [number for chunk in chunks for number in chunk.numbers]
    words: Counter[str] = Counter()
    for chunk in chunks:
        words.update(chunk.words)
    example = next(iter([*words, *numbers]), "")
    as_text = f"dtype={{{name!r}: str}}"

    if words and re.search(r"\d\D\d", example):
        values = [*words, *numbers]
        remedies = [
            key for key, form in _NUMBER_FORMATS.items() if all(map(form.fullmatch, values))
        ]
        if remedies:
            simple = [key for key in remedies if key in list(_NUMBER_FORMATS)[:2]]
            raise DataError(
                f"Column {name!r} holds numbers such as {example!r}, which would be read as text. "
                f"Pass {' or '.join(simple or remedies[:1])}, or {as_text} to keep the text."
            )

    num_words = sum(chunk.num_words for chunk in chunks)
    amount_share = sum(words[word] for word in filter(_AMOUNT.fullmatch, words)) / (
        words.total() or 1
    )
    num_amounts = num_words * amount_share
    missing_marks = sorted(filter(_MISSING.fullmatch, words))
    holds_codes = len(list(filter(_CODE.fullmatch, words))) >= _MIN_CODES
    # Categories such as 0, 1, 2 and 3+ are few and recur, unlike a typing error or a total.
    are_few = len(set(map(float, numbers))) + len(words) <= _MAX_CATEGORIES
    are_categories = are_few and num_words > len(words)
    if holds_codes or (are_categories and not (missing_marks or num_amounts or name in words)):
        return
    num_numbers = sum(chunk.num_numbers for chunk in chunks)
    if example and num_numbers + num_amounts > num_words - num_amounts:
        example = missing_marks[0] if missing_marks else example
        raise DataError(
            f"Column {name!r} is mostly numbers, but would be read as text because of values such "
            f"as {example!r}. If that stands for a missing value, pass na_values=[{example!r}]. "
            f"If it is a number, check decimal, or pass converters={{{name!r}: function}}. For a "
            "row of units or totals, pass skiprows=[1] or skipfooter=1. If it is text, pass "
            f"{as_text}."
        )

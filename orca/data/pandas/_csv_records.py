"""Splits delimited text into records, strictly, and knows the line on which each begins."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from learn.errors import DataError

Record = tuple[int, list[str]]

_STAND_IN = "\0"  # for a separator that `csv` cannot take. Decoding lets none through.
_FIELD_CHARACTERS = 64 << 20  # so that an unclosed quote does not swallow a whole large file
HINT = re.compile(r'"?sep=(.)"?[,;\t]*\r?\n?')  # Excel's first line


class QuoteError(DataError):
    """A quoted field does not end as it should."""


@dataclass(frozen=True, kw_only=True)
class Dialect:
    sep: str = ","
    is_pattern: bool = False
    quote: str | None = '"'
    escape: str | None = None
    doublequote: bool = True
    comment: str | None = None
    as_pandas: bool = False  # a comment may follow values, and the escape holds before anything
    strips_left: bool = False
    strips_right: bool = False
    skiprows: Any = 0  # of lines: their count, their numbers from 0, or a test of those

    def records(self, lines: Iterable[str], source: object) -> Iterator[Record]:
        start, is_between = 0, True
        is_plain = len(self.sep) == 1
        quoted = "{0}[^{0}]*{0}".format(re.escape(self.quote)) if self.quote else "(?!)"
        pattern = re.compile(f"({quoted})|(?:{self.sep})") if self.is_pattern else None
        comment = re.compile(f"({quoted})|{re.escape(self.comment or '')}.*")
        # Spark's escape holds only before a quote or itself, so C:\temp keeps its backslash.
        escaped = re.compile(f"({re.escape(self.escape or '')})(.)", re.DOTALL)

        def kept_escape(match: re.Match[str]) -> str:
            return match[0] if match[2] in (self.quote, self.escape) else match[1] + match[0]

        def prepared() -> Iterator[str]:
            nonlocal start, is_between
            skips = self.skiprows
            for index, line in enumerate(lines):
                if is_between:
                    if skips and _is_skipped(skips, index):
                        continue
                    if not index and HINT.fullmatch(line):
                        continue
                    if self.comment and self.comment in line:
                        if line.startswith(self.comment):
                            continue
                        if self.as_pandas:
                            line = comment.sub(lambda match: match[1] or "", line)
                    start, is_between = index + 1, False
                    if line.isspace():
                        line = "\n"
                if self.escape and not self.as_pandas and self.escape in line:
                    line = escaped.sub(kept_escape, line)
                if pattern:
                    line = pattern.sub(lambda match: match[1] or _STAND_IN, line.strip()) + "\n"
                yield line if is_plain or pattern else line.replace(self.sep, _STAND_IN)

        csv.field_size_limit(max(csv.field_size_limit(), _FIELD_CHARACTERS))
        reader = csv.reader(
            prepared(),
            delimiter=self.sep if is_plain else _STAND_IN,
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar=self.escape,
            doublequote=self.doublequote,
            skipinitialspace=self.strips_left,
            strict=True,
        )
        try:
            for fields in reader:
                if not is_plain:
                    fields = [field.replace(_STAND_IN, self.sep) for field in fields]
                yield start, [field.rstrip() for field in fields] if self.strips_right else fields
                is_between = True
        except csv.Error as error:
            is_open = "expected after" not in str(error)
            fault = "is never closed" if is_open else "is not closed at the end of its field"
            raise QuoteError(
                f"A quote in the row at line {start} of {source} {fault}. If quotes are ordinary "
                "characters in this file, pass quoting=3 (csv.QUOTE_NONE). If it writes a quote "
                "within a field as \\\", pass escapechar='\\\\'. Otherwise, mend that row."
            ) from None


def is_blank(fields: list[str]) -> bool:
    """Also a spreadsheet's empty row, ",,,". A lone "" is how a missing value is written."""
    return not (fields and fields[0].strip()) and fields != [""] and not "".join(fields).strip()


def _is_skipped(skiprows: Any, index: int) -> bool:
    if isinstance(skiprows, int):
        return index < skiprows
    return skiprows(index) if callable(skiprows) else index in skiprows

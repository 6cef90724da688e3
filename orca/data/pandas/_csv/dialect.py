"""How a CSV file separates and quotes its fields, and a strict tokenizer for any such dialect."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pandas.api.types import is_integer, is_list_like

from learn.errors import ArgumentError, DataError
from orca.data.pandas._files import LineReader
from orca.data.pandas._keywords import Keywords

Record = tuple[int, list[str]]  # the number of the line on which a row begins, and its fields

EXCEL_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\r?\n?')
# This replaces a separator that the `csv` module cannot take. LineReader refuses it in a file.
_PLACEHOLDER = "\0"
_MAX_FIELD_CHARACTERS = 64 << 20  # so that an unclosed quote does not swallow all of a large file


class QuoteError(DataError):
    """A quoted field does not end as it should."""


@dataclass(frozen=True, kw_only=True)
class Dialect:
    sep: str
    sep_is_regex: bool
    quote: str | None
    escape: str | None
    doublequote: bool
    comment: str | None
    # In pandas a comment may follow values, and the escape character applies before any character.
    # In Spark a comment begins a line, and the escape applies only before a quote or itself.
    has_pandas_rules: bool
    strip_left: bool
    strip_right: bool
    skiprows: Any  # a count of lines, a set of their numbers from 0, or a function of that number

    @staticmethod
    def of(keywords: Keywords, sep: str, skiprows: Any, strip_left: bool) -> Dialect:
        characters = {
            "quotechar": keywords.pop("quotechar", "quote", default='"'),
            "escapechar": keywords.pop("escapechar", "escape", default=""),
            "comment": keywords.pop("comment", default=""),
        }
        for name, value in characters.items():
            if not isinstance(value, str) or len(value) > 1 or value in (sep, "\n", "\r"):
                raise ArgumentError(f"{name} must be one character other than sep, not {value!r}.")
        quote, escape, comment = (value.strip("\0") or None for value in characters.values())
        quoting = keywords.choice("quoting", (csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE))
        quote = None if quoting == csv.QUOTE_NONE else quote
        if is_list_like(skiprows):
            skiprows = frozenset(skiprows)
        elif skiprows is None or (is_integer(skiprows) and skiprows >= 0):
            skiprows = int(skiprows or 0)
        elif not callable(skiprows):
            raise ArgumentError(
                f"skiprows must be a count, a list or a function, not {skiprows!r}."
            )
        return Dialect(
            sep=sep,
            sep_is_regex=sep == r"\s+" or (keywords.backend == "pandas" and _is_regex(sep)),
            quote=quote,
            escape=None if escape == quote else escape,  # That is how Spark asks for "" in quotes.
            doublequote=keywords.flag("doublequote", default=True),
            comment=comment,
            has_pandas_rules=keywords.backend == "pandas",
            strip_left=strip_left,
            strip_right=keywords.flag("ignoreTrailingWhiteSpace", default=False),
            skiprows=skiprows,
        )

    def records(self, lines: LineReader) -> Iterator[Record]:
        """Splits lines into rows with the `csv` module. It never reads beyond the current row."""
        first_line = 0  # of the current row, or 0 between rows
        is_one_character = len(self.sep) == 1
        quoted = "{0}[^{0}]*{0}".format(re.escape(self.quote)) if self.quote else "(?!)"
        sep_pattern = re.compile(f"({quoted})|(?:{self.sep})") if self.sep_is_regex else None
        comment_pattern = re.compile(f"({quoted})|{re.escape(self.comment or '')}.*")
        escape_pattern = re.compile(f"({re.escape(self.escape or '')})(.)", re.DOTALL)

        def keep_literal_escape(match: re.Match[str]) -> str:  # so that C:\temp keeps its backslash
            return match[0] if match[2] in (self.quote, self.escape) else match[1] + match[0]

        def prepare_lines() -> Iterator[str]:
            nonlocal first_line
            for line in lines:
                if not first_line:
                    if self._skips(lines.line_number - 1, line):
                        continue
                    if self.comment and self.has_pandas_rules and self.comment in line:
                        line = comment_pattern.sub(lambda match: match[1] or "", line)
                    first_line, line = lines.line_number, "\n" if line.isspace() else line
                if self.escape and not self.has_pandas_rules and self.escape in line:
                    line = escape_pattern.sub(keep_literal_escape, line)
                if sep_pattern:
                    yield sep_pattern.sub(lambda m: m[1] or _PLACEHOLDER, line.strip()) + "\n"
                else:
                    yield line if is_one_character else line.replace(self.sep, _PLACEHOLDER)

        csv.field_size_limit(max(csv.field_size_limit(), _MAX_FIELD_CHARACTERS))
        reader = csv.reader(
            prepare_lines(),
            delimiter=self.sep if is_one_character else _PLACEHOLDER,
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar=self.escape,
            doublequote=self.doublequote,
            skipinitialspace=self.strip_left,
            strict=True,
        )
        try:
            for fields in reader:
                if not is_one_character:
                    fields = [field.replace(_PLACEHOLDER, self.sep) for field in fields]
                yield first_line, list(map(str.rstrip, fields)) if self.strip_right else fields
                first_line = 0
        except csv.Error as error:
            is_open = "expected after" not in str(error)
            fault = "is never closed" if is_open else "is not closed at the end of its field"
            raise QuoteError(
                f"A quote in the row at line {first_line} of {lines.file} {fault}. If quotes are "
                "ordinary characters in this file, pass quoting=3 (csv.QUOTE_NONE). If it writes "
                "a quote within a field as \\\", pass escapechar='\\\\'. Otherwise, correct "
                "that row."
            ) from None

    def _skips(self, index: int, line: str) -> bool:
        if (self.comment and line.startswith(self.comment)) or (
            index == 0 and EXCEL_SEP_LINE.fullmatch(line)
        ):
            return True
        if isinstance(self.skiprows, int):
            return index < self.skiprows
        return self.skiprows(index) if callable(self.skiprows) else index in self.skiprows


def is_blank(fields: list[str]) -> bool:
    """Returns whether a row is empty, as a spreadsheet's ",,," is. A lone "" is a missing value."""
    if fields and fields[0].strip():  # Most rows stop here.
        return False
    return fields != [""] and not "".join(fields).strip()


def num_filled(fields: list[str]) -> int:
    """Returns the number of fields up to the last one that holds anything."""
    return max((count for count, field in enumerate(fields, 1) if field.strip()), default=0)


def _is_regex(sep: str) -> bool:
    try:
        return len(sep) > 1 and bool(set(sep) & set(r"\[|+*?(")) and not re.match(sep, "")
    except re.error:
        return False

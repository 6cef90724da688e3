"""Finds a CSV file's separator from its first rows, and refuses a start that would be misread."""

from __future__ import annotations

import io
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, dropwhile, islice

from learn.errors import DataError
from orca.data.pandas._csv.dialect import (
    EXCEL_SEP_LINE,
    Dialect,
    QuoteError,
    Record,
    is_blank,
    num_filled,
)
from orca.data.pandas._csv.header import NUMBER, has_word_above_numbers, looks_like_data
from orca.data.pandas._files import DataFile, Encoding, LineReader

_SEPARATORS = (",", ";", "\t", "|", "::")
_MAX_ROWS = 100
_MAX_CHARACTERS = 1 << 18


@dataclass(frozen=True)
class Sample:
    """The first lines of a file, and the dialect in which they are split into rows."""

    file: DataFile
    lines: list[str]
    dialect: Dialect
    header_row: int | None

    @staticmethod
    def of(
        files: list[DataFile], encoding: Encoding, dialect: Dialect, header_row: int | None
    ) -> Sample:
        """Samples the first file that is not blank."""
        skipped = (header_row or 0) + (dialect.skiprows if isinstance(dialect.skiprows, int) else 0)
        for file in files:
            with encoding.open(file) as reader:
                lines, size = list(islice(reader, skipped + 3)), 0
                for line in reader:
                    lines.append(line)
                    if (size := size + len(line)) > _MAX_CHARACTERS:
                        break
            if "".join(lines).strip():
                return Sample(file, lines, dialect, header_row)
        raise DataError(f"{files[0]} holds no data, only blank lines. Check the path.")

    @cached_property
    def records(self) -> list[Record]:
        """The rows that are not blank, from the header on.

        They stop at a faulty quote, because the sample itself may end within a quoted field.
        """
        text = io.StringIO("".join(self.lines), newline="")
        records = (
            r for r in self.dialect.records(LineReader(text, self.file)) if not is_blank(r[1])
        )
        start = self.header_row or 0
        result: list[Record] = []
        with suppress(QuoteError):
            result.extend(islice(records, start, start + _MAX_ROWS))
        return result

    @property
    def rows(self) -> list[list[str]]:
        return [fields for _, fields in self.records]

    @property
    def has_header(self) -> bool:
        return self.header_row is not None

    def with_sep(self, sep: str) -> Sample:
        return replace(self, dialect=replace(self.dialect, sep=sep, sep_is_regex=False))

    def infer_sep(self, *, is_header_given: bool) -> str:
        if re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', "".join(self.lines[:5])):
            raise DataError(f"{self.file} is JSON. Use read_json.")
        if excel_line := EXCEL_SEP_LINE.fullmatch(self.lines[0]):
            return excel_line[1]
        widths = self._widths_by_sep()
        even = [sep for sep in widths if _is_even(widths[sep])]
        if len(even) == 1 and (self.has_header or even[0] in ",;\t"):  # "a|b" may be one value.
            return even[0]
        if even:
            choices = " or ".join(f"sep={sep!r}" for sep in dict.fromkeys([*even, ","]))
            raise DataError(f"It is not clear what separates {self.file}'s fields. Pass {choices}.")
        rows = [line.split() for line in self.lines[self.has_header : _MAX_ROWS] if line.strip()]
        are_numbers = all(map(NUMBER.fullmatch, chain(*rows)))
        if are_numbers and _is_even(list(map(len, rows))) and not _regularity(widths["\t"]):
            raise DataError(f"Spaces separate the numbers of {self.file}. Pass sep=r'\\s+'.")

        # No separator gives even rows, so the most regular one wins, and later checks say why.
        in_first_row = [sep for sep in widths if widths[sep] and widths[sep][0] > 1]
        regularity = {sep: _regularity(widths[sep]) for sep in widths}
        likely = [sep for sep in widths if regularity[sep] >= 0.5] or in_first_row or [","]
        best = max(likely, key=lambda sep: (sep in in_first_row, regularity[sep]))
        may_be_one_column = self.has_header and not in_first_row and set(widths[","]) == {1}
        if may_be_one_column and (is_header_given or self.with_sep(best).holds_lists()):
            return ","
        return best

    def has_row_names(self) -> bool:
        """Returns whether every row has one field more than the header, as R writes them."""
        header, *rows = self.rows
        rows = [row for row in rows if row != header]
        if {len(row) for row in rows} != {len(header) + 1}:
            return False
        is_title = has_word_above_numbers(rows[0], rows[1:])  # The second row is the real header.
        return any(row[-1].strip() for row in rows) and not is_title

    def row_names_error(self) -> DataError:
        (header_line, _), (first_line, _), *_ = self.records
        return DataError(
            f"Line {header_line} of {self.file}, split at {self.dialect.sep!r}, has one field "
            "fewer than the rows below. If they begin with row names, as R writes them, pass "
            f"index_col=0. If it is a title, pass skiprows={first_line - 1}. Otherwise pass names "
            f"for all the columns, with header=0.{self._sep_advice()}"
        )

    def check_sep(self) -> None:
        """Refuses the user's separator if it splits no row, while another splits all evenly."""
        if all(len(row) == 1 for row in self.rows):
            for sep, widths in self._widths_by_sep().items():
                if _is_even(widths):
                    raise DataError(
                        f"{self.file} has no {self.dialect.sep!r} between its fields, but "
                        f"{sep!r}. Pass sep={sep!r}. To read whole lines into one column, pass "
                        "names=['text']."
                    )

    def check_no_title(self, *, is_start_given: bool) -> None:
        """Refuses a first row that fills fewer fields than the rows below it.

        If the user has said where the table starts, empty fields in that row are taken as meant.
        """
        first, *rest = self.rows
        if not rest:
            return
        filled, usual = num_filled(first), _most_common(list(map(num_filled, rest)))
        if len(first) >= usual:  # A spreadsheet pads its title with separators.
            is_label = not NUMBER.fullmatch(first[0]) and NUMBER.fullmatch(rest[-1][0])
            if is_start_given or not (self.has_header or (is_label and filled == 1)):
                return
        if filled >= usual or (not self.has_header and filled > 1):
            return
        line, fields = next(record for record in self.records if num_filled(record[1]) >= usual)
        if self.has_header and filled > 1 and any(map(NUMBER.fullmatch, fields)):
            return  # No header follows, so it is the rows that are too long.
        as_it_is = "header=0" if self.has_header else "skiprows=0"
        remedy = as_it_is if len(first) >= usual else "names for all the columns, with header=0"
        raise DataError(
            f"Line {self.records[0][0]} of {self.file}, split at {self.dialect.sep!r}, fills "
            f"{filled} of the {usual} fields that the rows below have, like a title. Pass "
            f"skiprows={line - 1} to start at line {line}. If it is not a title, pass {remedy}, "
            f"or the right sep.{self._sep_advice()}"
        )

    def check_header_is_not_data(self) -> None:
        if looks_like_data(self.rows[0], self.rows[1:]):
            raise DataError(
                f"The first row of {self.file} looks like data, and not like column names. Pass "
                "header=None or names=[...], or header=0 if it is the header."
            )

    def check_no_space_before_names(self) -> None:
        names = [] if self.dialect.sep == " " else self.rows[0][1:]
        if names and all(name.startswith(" ") and name.strip() for name in names):
            raise DataError(
                f"{self.file} has a space after each separator, so a column would be named "
                f"{names[0]!r}. Pass skipinitialspace=True, or skipinitialspace=False to keep them."
            )

    def check_no_space_before_quotes(self) -> None:
        if not self.dialect.quote or self.dialect.sep == " ":  # There it ends an empty field.
            return
        stripped = replace(self, dialect=replace(self.dialect, strip_left=True))
        for (line, fields), clean_fields in zip(self.records, stripped.rows, strict=False):
            if list(map(str.strip, fields)) != list(map(str.strip, clean_fields)):
                raise DataError(
                    f"Line {line} of {self.file} has a space before a quoted field. Pass "
                    "skipinitialspace=True, or quoting=3 if quotes are ordinary characters."
                )

    def holds_lists(self) -> bool:
        """Tells one column with cells such as "A|B" and "C" from a table under a title.

        Such a table would have even rows, or some numbers.
        """
        rows = list(dropwhile(lambda row: len(row) == 1, self.rows))
        is_text = not any(map(NUMBER.fullmatch, chain(*rows)))
        return self.dialect.sep != "\t" and is_text and any(len(row) == 1 for row in rows)

    def _widths_by_sep(self) -> dict[str, list[int]]:
        return {sep: list(map(len, self.with_sep(sep).rows)) for sep in _SEPARATORS}

    def _sep_advice(self) -> str:
        if self.dialect.sep == " ":
            return " If several spaces are one separator, pass sep=r'\\s+'."
        if len(self.rows[0]) == 1 and self.dialect.sep != ",":
            return " If the file has one column, pass sep=','."
        return ""


def _most_common(widths: list[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width))


def _regularity(widths: list[int]) -> float:
    """Returns the share of the rows that have the most common width above 1."""
    several = [width for width in widths if width > 1]
    return several.count(_most_common(several)) / len(widths) if several else 0


def _is_even(widths: list[int]) -> bool:
    return len(set(widths)) == 1 and widths[0] > 1

"""Judges a CSV file by its first lines: the separator, a title, and whether it has a header."""

from __future__ import annotations

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, dropwhile, islice

from learn.errors import DataError
from orca.data.pandas._csv_cells import NUMBER, heads, looks_like_data
from orca.data.pandas._csv_records import HINT, Dialect, QuoteError, Record, is_blank
from orca.data.pandas._files import File
from orca.data.pandas._opening import Decoding

_SEPARATORS = (",", ";", "\t", "|", "::")
_ROWS = 100
_CHARACTERS = 1 << 18


@dataclass(frozen=True)
class Head:
    file: File
    lines: list[str]
    above: int  # the rows that `header=n` passes over

    @staticmethod
    def of(file: File, decoding: Decoding, dialect: Dialect, above: int) -> Head:
        lines, size = [], 0
        skipped = above + (dialect.skiprows if isinstance(dialect.skiprows, int) else 0)
        for line in decoding.lines(file):
            lines.append(line)
            size += len(line) if len(lines) > skipped + 3 else 0
            if size > _CHARACTERS:
                break
        return Head(file, lines, above)

    def records(self, dialect: Dialect) -> list[Record]:
        """Up to a faulty quote. The full read reports that, since the sample may end in a field."""
        found: list[Record] = []
        with suppress(QuoteError):
            filled = (r for r in dialect.records(self.lines, self.file) if not is_blank(r[1]))
            for record in islice(filled, self.above, self.above + _ROWS):
                found.append(record)
        return found

    def separator(self, dialect: Dialect, *, has_header: bool, is_sure: bool) -> str:
        """`is_sure`: the caller has said which row is the header."""
        if self.lines and (hint := HINT.fullmatch(self.lines[0])):
            return hint[1]
        widths = self._widths(dialect)
        even = [sep for sep, found in widths.items() if _is_even(found)]
        # Without a header, "a|b" may well be a value.
        if len(even) == 1 and (has_header or even[0] in ",;\t"):
            return even[0]
        if even:
            choices = " or ".join(f"sep={sep!r}" for sep in dict.fromkeys([*even, ","]))
            raise DataError(f"It is not clear what separates {self.file}'s fields. Pass {choices}.")
        rows = [line.split() for line in self.lines[has_header:_ROWS] if line.strip()]
        are_numbers = all(map(NUMBER.fullmatch, chain(*rows)))
        if are_numbers and _is_even(list(map(len, rows))) and not _usual_share(widths["\t"]):
            raise DataError(f"Spaces separate the numbers of {self.file}. Pass sep=r'\\s+'.")
        splitting = [sep for sep, found in widths.items() if found and found[0] > 1]
        shares = {sep: _usual_share(found) for sep, found in widths.items()}
        likely = [sep for sep in shares if shares[sep] >= 0.5] or splitting or [","]
        best = max(likely, key=lambda sep: (sep in splitting, shares[sep]))
        is_whole = has_header and not splitting and set(widths[","]) == {1}
        if is_whole and (is_sure or self._holds_lists(replace(dialect, sep=best))):
            return ","
        return best

    def lacks_first_name(self, dialect: Dialect) -> bool:
        """R writes no name above its row names."""
        header, *rows = (fields for _, fields in self.records(dialect))
        rows = [row for row in rows if row != header]
        if {len(row) for row in rows} != {len(header) + 1}:
            return False
        # A header in the second row makes the first a title.
        return any(row[-1].strip() for row in rows) and not heads(rows[0], rows[1:])

    def refuse_row_names(self, dialect: Dialect) -> None:
        (first, header), (line, _), *_ = self.records(dialect)
        raise DataError(
            f"Line {first} of {self.file}, split at {dialect.sep!r}, has one field fewer than the "
            "rows below. If they begin with row names, as R writes them, pass index_col=0. If it "
            f"is a title, pass skiprows={line - 1}. Otherwise pass names for all the columns, with "
            f"header=0.{_other_sep(dialect, header)}"
        )

    def refuse_one_column(self, dialect: Dialect) -> None:
        if all(len(fields) == 1 for _, fields in self.records(dialect)):
            for sep, found in self._widths(dialect).items():
                if _is_even(found):
                    raise DataError(
                        f"{self.file} has no {dialect.sep!r} between its fields, but {sep!r}. Pass "
                        f"sep={sep!r}, or for whole lines in one column, names=['text']."
                    )

    def refuse_title(self, dialect: Dialect, *, has_header: bool, is_sure: bool) -> None:
        """`is_sure`: the caller has said where the table starts, so gaps in that row are meant."""
        records = self.records(dialect)
        if len(records) < 2:
            return
        first, rest = records[0][1], [fields for _, fields in records[1:]]
        usual = _usual([_used(fields) for fields in rest])
        if len(first) >= usual:  # a spreadsheet pads its title with separators
            is_label = not NUMBER.fullmatch(first[0]) and NUMBER.fullmatch(rest[-1][0])
            if is_sure or not (has_header or (is_label and _used(first) == 1)):
                return
        if _used(first) >= usual or (not has_header and _used(first) > 1):
            return
        line, fields = next(record for record in records if _used(record[1]) >= usual)
        if has_header and _used(first) > 1 and any(map(NUMBER.fullmatch, fields)):
            return  # no header follows, so it is the rows that are too long
        header = "header=0" if has_header else "skiprows=0"
        remedy = header if len(first) >= usual else "names for all the columns, with header=0"
        raise DataError(
            f"Line {records[0][0]} of {self.file}, split at {dialect.sep!r}, fills {_used(first)} "
            f"of the {usual} fields that the rows below have, like a title. Pass "
            f"skiprows={line - 1} to start at line {line}. If it is no title, pass {remedy}, or "
            f"the right sep.{_other_sep(dialect, first)}"
        )

    def refuse_data_as_header(self, dialect: Dialect) -> None:
        header, *rows = (fields for _, fields in self.records(dialect))
        if looks_like_data(header, rows):
            raise DataError(
                f"The first row of {self.file} looks like data, and not like column names. Pass "
                "header=None or names=[...], or header=0 if it is the header."
            )

    def refuse_json(self) -> None:
        if re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', "".join(self.lines[:5])):
            raise DataError(f"{self.file} is JSON. Use read_json.")

    def refuse_spaced_names(self, dialect: Dialect) -> None:
        names = self.records(dialect)[0][1][1:]
        if (
            names
            and dialect.sep != " "
            and all(name.startswith(" ") and name.strip() for name in names)
        ):
            raise DataError(
                f"{self.file} has a space after each separator, so a column would be named "
                f"{names[0]!r}. Pass skipinitialspace=True, or skipinitialspace=False to keep them."
            )

    def refuse_spaced_quotes(self, dialect: Dialect) -> None:
        # Where a space separates, a second one ends an empty field.
        if dialect.quote and dialect.sep != " ":
            stripped = self.records(replace(dialect, strips_left=True))
            for (line, fields), (_, clean) in zip(self.records(dialect), stripped, strict=False):
                if [field.strip() for field in fields] != [field.strip() for field in clean]:
                    raise DataError(
                        f"Line {line} of {self.file} has a space before a quoted field. Pass "
                        "skipinitialspace=True, or quoting=3 if quotes are ordinary characters."
                    )

    def _holds_lists(self, dialect: Dialect) -> bool:
        """Cells such as "A|B" and "C". Under a title, a table has even rows or some numbers."""
        rows = list(dropwhile(lambda row: len(row) == 1, (r[1] for r in self.records(dialect))))
        is_text = not any(map(NUMBER.fullmatch, chain(*rows)))
        return dialect.sep != "\t" and is_text and any(len(row) == 1 for row in rows)

    def _widths(self, dialect: Dialect) -> dict[str, list[int]]:
        trials = {sep: replace(dialect, sep=sep, is_pattern=False) for sep in _SEPARATORS}
        return {sep: [len(r[1]) for r in self.records(trial)] for sep, trial in trials.items()}


def _other_sep(dialect: Dialect, first: list[str]) -> str:
    if dialect.sep == " ":
        return " If several spaces are one separator, pass sep=r'\\s+'."
    if len(first) == 1 and dialect.sep != ",":
        return " If the file has one column, pass sep=','."
    return ""


def _used(fields: list[str]) -> int:
    """The fields up to the last that holds anything."""
    return max((place for place, field in enumerate(fields, 1) if field.strip()), default=0)


def _usual(widths: list[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width))


def _usual_share(widths: list[int]) -> float:
    several = [width for width in widths if width > 1]
    return several.count(_usual(several)) / len(widths) if several else 0


def _is_even(widths: list[int]) -> bool:
    return len(set(widths)) == 1 and widths[0] > 1

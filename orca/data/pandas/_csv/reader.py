"""Checks the rows of a CSV file in an executor, and has pandas parse them.

pandas accepts some malformed rows in silence, such as a stray quote that swallows the next lines.
So one regular expression first checks each block of the file. A block of plain rows goes to pandas
as it is. Any other block is tokenized row by row, and either refused or rewritten as plain rows.
"""

from __future__ import annotations

import io
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, ClassVar

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from learn.errors import DataError
from orca.data._shards.frames.schema import MAX_EXACT_INTEGER
from orca.data.pandas._columns import format_names
from orca.data.pandas._csv.dialect import Dialect, Record, is_blank, num_filled
from orca.data.pandas._csv.header import is_word
from orca.data.pandas._files import DataFile, Encoding, LineReader
from orca.data.pandas._request import ChunkLimit, Format
from orca.data.pandas._schema import exact_integers, rounding_error

_INTEGER = re.compile(r"\s*[+-]?\d+\s*")
_NO_BREAK_THOUSANDS = re.compile(r"(?<=\d)[\xa0\u202f](?=\d{3})")  # as spreadsheets group digits
_MAX_PATTERN_COLUMNS = 1000  # For a wider table, the pattern is slower than the tokenizer.


@dataclass(frozen=True, kw_only=True)
class CsvFormat(Format):
    is_untyped: ClassVar[bool] = True

    encoding: Encoding
    dialect: Dialect
    header_row: int | None
    # The other files are compared with the first one's header, or if it has none, with its width.
    first_file: DataFile
    first_header: list[str]
    first_width: int
    typed_positions: list[int]  # of the columns that hold only numbers or dates
    has_row_names: bool  # R writes them in a first field, which the header lacks.
    names: list[Any]  # one for each field
    has_given_names: bool
    selected: list[Any]
    dtypes: dict[Any, Any]
    pandas_options: dict[str, Any]
    on_bad_lines: str
    skip_blank_lines: bool
    skipfooter: int
    nrows: int | None

    def split(self, file: DataFile, size: float) -> list[DataFile]:
        # A split may begin within a quoted field. The user's converters must not see its cells.
        if self._counts_rows or "converters" in self.pandas_options:
            return [file]
        return self.encoding.split(file, size)

    def read(
        self, file: DataFile, limit: ChunkLimit, dtypes: dict[Any, Any]
    ) -> Iterator[pd.DataFrame]:
        texts = self._plain_text(file, counts_rows=limit.rows is not None)
        for batch in limit.batches((text, len(text)) for text in texts):
            yield self._parse("".join(batch), self.dtypes | dtypes, file)

    def unparsed_rows(self, file: DataFile) -> Iterator[str]:
        """Yields each checked row as comma-separated text, for Spark's parser."""
        with self.encoding.open(file) as lines:
            header = self._read_header(lines)
            for fields in self._rows(lines, header):
                yield join_fields(fields, ",")

    @property
    def _sep(self) -> str:
        """The separator of plain rows. It is the file's own if that is one of the usual ones."""
        return self.dialect.sep if self.dialect.sep in (";", "\t", "|") else ","

    @property
    def _counts_rows(self) -> bool:
        """Whether a row's position decides if it is kept, other than at the start of the file."""
        skips_chosen_rows = not isinstance(self.dialect.skiprows, int)
        return self.nrows is not None or self.skipfooter > 0 or skips_chosen_rows

    def _plain_text(self, file: DataFile, *, counts_rows: bool) -> Iterator[str]:
        """Yields the file's data as single rows or as blocks of rows, in the plain dialect."""
        sep = self._sep
        with self.encoding.open(file) as lines:
            header = self._read_header(lines)
            is_plain = None if counts_rows else self._plain_block_test(header, file)
            for fields in self._rows(lines, header):
                yield join_fields(fields, sep) + "\n"
                if is_plain:  # The tokenizer is now between two rows, so blocks can bypass it.
                    yield from lines.blocks_while(is_plain)

    def _plain_block_test(self, header: list[str], file: DataFile) -> Callable[[str], bool] | None:
        """Returns a test for a block of lines that `_rows` would pass on unchanged.

        It returns None if the options make every row go through the tokenizer.
        """
        dialect, width = self.dialect, len(self.names)
        edits_fields = dialect.strip_left or dialect.strip_right or self._field_order(header, file)
        if self._counts_rows or edits_fields:
            return None
        if dialect.sep != self._sep or width > _MAX_PATTERN_COLUMNS:
            return None
        special = ["\0", "\ufeff", dialect.comment, dialect.escape]
        if dialect.quote != '"' or not dialect.doublequote:
            special += ['"', dialect.quote]
        sep = re.escape(dialect.sep)
        field = rf'(?:[^{sep}"\r\n]*|"(?:[^"]|"")*")'
        full_rows = rf"\A(?:{sep.join([field] * width)}\r?\n)*\z"
        names = (re.escape(name).replace('"', '"+') for name in header)
        header_again = sep.join(f'"?{name}"?' for name in names) or "(?!)"
        blank_or_header = re.compile(rf'\n(?:[\s"{sep}]*|{header_again}\r?)\n')

        def is_plain(block: str) -> bool:
            if any(character and character in block for character in special):
                return False
            # Arrow's engine, RE2, is several times as fast as Python's on the long pattern.
            has_full_rows = pc.match_substring_regex(pa.scalar(block.encode()), full_rows).as_py()
            return has_full_rows and not blank_or_header.search("\n" + block)

        return is_plain

    def _read_header(self, lines: LineReader) -> list[str]:
        """Returns the file's header, and leaves `lines` before the rows of data."""
        if lines.file.byte_range and lines.file.byte_range.start:
            # The lines to skip and the header are in the first split, and not in this one.
            lines.line_number = self.dialect.skiprows + 1
            with self.encoding.open(replace(lines.file, byte_range=None)) as first_lines:
                return self._read_header(first_lines)
        if self.header_row is None:
            return []
        rows = (fields for _, fields in self.dialect.records(lines) if not is_blank(fields))
        return next(islice(rows, self.header_row, None), [])

    def _rows(self, lines: LineReader, header: list[str]) -> Iterator[list[str]]:
        """Returns the rows of data, each with one field for each name."""
        file, records = lines.file, self.dialect.records(lines)
        order = self._field_order(header, file)
        if self.skip_blank_lines:
            records = (record for record in records if not is_blank(record[1]))
        if self.skipfooter:
            records = _drop_last(records, self.skipfooter)
        if header and self._cannot_be_data([header[n] for n in order] if order else header):
            # The header recurs where several files were joined into one.
            records = (record for record in records if record[1] != header)
        rows = self._fit_widths(records, file, has_header=bool(header))
        if order:
            rows = ([row[position] for position in order] for row in rows)
        return islice(rows, self.nrows)

    def _cannot_be_data(self, header: list[str]) -> bool:
        typed = (name for position, name in enumerate(header) if position in self.typed_positions)
        return self.has_row_names or any(map(is_word, typed))

    def _field_order(self, header: list[str], file: DataFile) -> list[int] | None:
        """Returns where this file has the first file's columns, if it has them in another order."""
        expected, actual = _strip_names(self.first_header), _strip_names(header)
        if not header or expected == actual:
            return None
        are_distinct = len(set(expected)) == len(expected) == len(self.names)
        if sorted(expected) == sorted(actual) and are_distinct:
            return [actual.index(name) for name in expected]
        if self.has_given_names and len(expected) == len(actual):
            return None
        raise DataError(
            f"The headers differ: {self.first_file} has {format_names(expected)}, and {file} has "
            f"{format_names(actual)}. Read them in separate calls, or choose files with "
            "pathGlobFilter='*.csv'. If only the spelling differs, pass header=0 with "
            "names=[...]. If they have no header, pass header=None."
        )

    def _fit_widths(
        self, records: Iterable[Record], file: DataFile, *, has_header: bool
    ) -> Iterator[list[str]]:
        width = len(self.names)
        # Without a header, only a file's first row can show that it is another table.
        checks_first = not has_header and file != self.first_file and self.on_bad_lines == "error"
        for line, fields in records:
            count = len(fields)
            if checks_first and not is_blank(fields):
                checks_first = False
                if count < self.first_width:
                    raise DataError(
                        f"{file} begins with {count} fields, and {self.first_file} with "
                        f"{self.first_width}. Read them in separate calls, or pass "
                        "on_bad_lines='fit' to pad or cut the rows."
                    )
            if count == width:
                yield fields
            elif count > width and not "".join(fields[width:]).strip():
                yield fields[:width]
            elif 1 < count < width or is_blank(fields) or self.on_bad_lines == "fit":
                yield (fields + [""] * width)[:width]
            elif self.on_bad_lines == "error":
                raise self._width_error(line, count, file)

    def _width_error(self, line: int, count: int, file: DataFile) -> DataError:
        remedy = (
            "If that line is a note, pass comment='#'. If it is below the table, pass "
            "skipfooter=1, or the number of such lines"
        )
        if count > len(self.names):
            remedy = "Quote any value that holds the separator, or pass names for all the columns"
            if self.dialect.sep == " ":
                remedy = f"If several spaces are one separator, pass sep=r'\\s+'. {remedy}"
        return DataError(
            f"Line {line} of {file}, split at {self.dialect.sep!r}, has {count} "
            f"field{'s' * (count != 1)}, and the table has {len(self.names)}. {remedy}. "
            "on_bad_lines='skip' drops such rows, and on_bad_lines='fit' pads or cuts them."
        )

    def _parse(self, text: str, dtypes: dict[Any, Any], file: DataFile) -> pd.DataFrame:
        if self.pandas_options.get("thousands") == " ":
            text = _NO_BREAK_THOUSANDS.sub(" ", text)
        content = text.encode()
        try:
            frame = self._read_columns(content, self.selected, dtypes)
        except (TypeError, ValueError, OverflowError) as error:
            raise self._parse_error(content, dtypes, file, error) from None
        for name, column in frame.items():
            is_inferred = name not in dtypes and name not in self.pandas_options.get(
                "converters", ()
            )
            if is_inferred and column.dtype.kind == "f" and column.abs().max() >= MAX_EXACT_INTEGER:
                frame[name] = self._undo_rounding(content, column)
        return frame

    def _read_columns(
        self, content: bytes, names: list[Any], dtypes: dict[Any, Any]
    ) -> pd.DataFrame:
        converters, wanted = self.pandas_options.get("converters", ()), set(names)
        positions = [position for position, name in enumerate(self.names) if name in wanted]
        return pd.read_csv(
            io.BytesIO(content),
            sep=self._sep,
            header=None,
            names=self.names,
            usecols=positions if content and len(positions) < len(self.names) else None,
            dtype={name: dtype for name, dtype in dtypes.items() if name not in converters},
            skip_blank_lines=False,
            low_memory=False,  # Otherwise pandas infers types in pieces, and mixes them.
            **self.pandas_options,
        )

    def _undo_rounding(self, content: bytes, floats: pd.Series) -> pd.Series:
        """Reads a column of large floats again, since pandas rounds integers that have nulls."""
        name = floats.name
        cells = self._read_columns(content, [name], {name: object})[name].where(floats.notna())
        cells = cells.str.replace(self.pandas_options.get("thousands", "_"), "", regex=False)
        integers = [int(c) if isinstance(c, str) and _INTEGER.fullmatch(c) else None for c in cells]
        if all(integer is None or abs(integer) <= MAX_EXACT_INTEGER for integer in integers):
            return floats
        if integers.count(None) > floats.isna().sum():
            raise rounding_error(name)
        return exact_integers(integers)

    def _parse_error(
        self, content: bytes, dtypes: dict[Any, Any], file: DataFile, error: Exception
    ) -> DataError:
        """Finds the column that does not fit its dtype, which pandas' own error does not name."""
        for name in (name for name in self.selected if name in dtypes):
            try:
                self._read_columns(content, [name], {name: dtypes[name]})
            except (TypeError, ValueError, OverflowError) as cause:
                return DataError(
                    f"Column {name!r} of {file} does not fit its dtype: {cause}. Pass another "
                    "dtype, such as 'Int64' for integers with missing values, or list the texts "
                    "that stand for a missing value in na_values=[...]."
                )
        options = ", ".join(self.pandas_options)
        return DataError(
            f"pandas cannot read {file} with {options}: {error}. Check those options against the "
            "file."
        )


def join_fields(fields: list[str], sep: str) -> str:
    """Returns a plain row. It is several times as fast as csv.writer, as few rows need quotes."""
    line = sep.join(fields)
    if line.count(sep) < len(fields) and not ('"' in line or "\n" in line or "\r" in line):
        return line or '""'
    return sep.join('"' + field.replace('"', '""') + '"' if field else "" for field in fields)


def _strip_names(header: list[str]) -> list[str]:
    return [name.strip() for name in header[: num_filled(header)]]


def _drop_last(records: Iterable[Record], count: int) -> Iterator[Record]:
    pending: deque[Record] = deque()
    for record in records:
        pending.append(record)
        if len(pending) > count:
            yield pending.popleft()

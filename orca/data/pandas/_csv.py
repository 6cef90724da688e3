"""CSV files: checks every row, and has pandas turn the fields into values."""

from __future__ import annotations

import io
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar

import pandas as pd

from learn.errors import DataError
from orca.data.pandas._csv_cells import is_word
from orca.data.pandas._csv_records import Dialect, Record, is_blank
from orca.data.pandas._dtypes import EXACT, cast, integers, rounding
from orca.data.pandas._files import File
from orca.data.pandas._format import Limit, Piece, gathered
from orca.data.pandas._opening import Decoding
from orca.data.pandas._shaping import listed

_INTEGER = re.compile(r"\s*[+-]?\d+\s*")
_GROUP_SPACE = re.compile(r"(?<=\d)[\xa0\u202f](?=\d{3})")  # as spreadsheets group digits


@dataclass(frozen=True, kw_only=True)
class Csv:
    """A piece holds its rows as plain comma-separated text, whatever the file's dialect was."""

    is_text: ClassVar[bool] = True

    decoding: Decoding
    dialect: Dialect
    header_row: int | None
    header: list[str] | None  # as `first` spells it
    typed: list[int]  # the places of the columns that hold only numbers or dates
    has_row_names: bool  # in a first field, which the header lacks
    first: File
    first_width: int
    names: list[Any]  # one for each field
    is_renamed: bool
    kept: list[Any]
    dtypes: dict[Any, Any]
    values: dict[str, Any]  # pandas' keywords
    bad_lines: str
    keeps_blanks: bool
    skipfooter: int
    nrows: int | None

    def cut(self, file: File, limit: Limit) -> Iterator[Piece]:
        records = self.dialect.records(self.decoding.lines(file), file)
        header = None
        if self.header_row is not None:
            filled = (fields for _, fields in records if not is_blank(fields))
            header = next(islice(filled, self.header_row, None), None)
        order = self._order(header, file) if header else None
        if not self.keeps_blanks:
            records = (record for record in records if not is_blank(record[1]))
        if self.skipfooter:
            records = _without_last(records, self.skipfooter)
        if header and self._cannot_be_data(header, order):  # so files were joined there
            records = (record for record in records if record[1] != header)
        rows = self._checked(records, header, file)
        if order:
            rows = ([row[place] for place in order] for row in rows)
        return gathered(file, map(_joined, islice(rows, self.nrows)), limit)

    def parse(self, piece: Piece, unconverted: Collection[Any]) -> pd.DataFrame:
        rows = "\n".join([*piece.content, ""])
        text = (
            _GROUP_SPACE.sub(" ", rows) if self.values.get("thousands") == " " else rows
        ).encode()
        # pandas would wrap a value that is too large for a narrow integer type.
        narrow = {n: kind for n, kind in self.dtypes.items() if _is_narrow(kind) and n in self.kept}
        dtypes = self.dtypes | dict.fromkeys(narrow, "int64") | dict.fromkeys(unconverted, str)
        try:
            frame = self._read(text, self.kept, dtypes)
        except (TypeError, ValueError, OverflowError) as error:
            raise self._unreadable(text, dtypes, piece.file, error) from None
        for name, dtype in frame.dtypes.items():
            is_free = name not in dtypes and name not in self.values.get("converters", ())
            if is_free and dtype.kind == "f" and frame[name].abs().max() >= EXACT:
                frame[name] = self._unrounded(text, frame[name])
        return cast(frame, narrow)

    def _cannot_be_data(self, header: list[str], order: list[int] | None) -> bool:
        names = [header[place] for place in order] if order else header
        return self.has_row_names or any(is_word(n) for p, n in enumerate(names) if p in self.typed)

    def _order(self, header: list[str], file: File) -> list[int] | None:
        """Where the first file's columns are in this one, if they are elsewhere."""
        ours, theirs = (_trimmed(names) for names in (self.header or [], header))
        if ours == theirs:
            return None
        if sorted(ours) == sorted(theirs) and len(set(ours)) == len(ours) == len(self.names):
            return [theirs.index(name) for name in ours]
        if self.is_renamed and len(ours) == len(theirs):
            return None
        raise DataError(
            f"The headers differ: {self.first} has {listed(ours)}, and {file} has "
            f"{listed(theirs)}. Read them apart, or choose files with pathGlobFilter='*.csv'. If "
            "only the spelling differs, pass header=0 with names=[...]. If they have no header, "
            "pass header=None."
        )

    def _checked(
        self, records: Iterable[Record], header: list[str] | None, file: File
    ) -> Iterator[list[str]]:
        width = len(self.names)
        # With no header to compare, only its first row tells that a file is another table.
        must_fill = header is None and file != self.first and self.bad_lines == "error"
        for line, fields in records:
            count = len(fields)
            if must_fill and not is_blank(fields):
                must_fill = False
                if count < self.first_width:
                    raise DataError(
                        f"{file} begins with {count} fields, and {self.first} with "
                        f"{self.first_width}. Read them apart, or pass on_bad_lines='fit'."
                    )
            if count == width:
                yield fields
            elif count > width and not "".join(fields[width:]).strip():
                yield fields[:width]
            elif 1 < count < width or is_blank(fields) or self.bad_lines == "fit":
                yield (fields + [""] * width)[:width]
            elif self.bad_lines == "error":
                raise self._uneven(line, count, file)

    def _uneven(self, line: int, count: int, file: File) -> DataError:
        remedy = (
            "Quote any value that holds the separator, or pass names for all the columns"
            if count > len(self.names)
            else "For a note, pass comment='#' or, below the table, skipfooter=1 (its rows)"
        )
        if self.dialect.sep == " " and count > len(self.names):
            remedy = f"If several spaces are one separator, pass sep=r'\\s+'. {remedy}"
        return DataError(
            f"Line {line} of {file}, split at {self.dialect.sep!r}, has {count} "
            f"field{'s' * (count != 1)}, and the table has {len(self.names)}. {remedy}. "
            "on_bad_lines='skip' drops such rows, and on_bad_lines='fit' pads or cuts them."
        )

    def _read(self, text: bytes, columns: list[Any], dtypes: dict[Any, Any]) -> pd.DataFrame:
        converted, wanted = self.values.get("converters", ()), set(columns)
        places = [place for place, name in enumerate(self.names) if name in wanted]
        return pd.read_csv(
            io.BytesIO(text),
            header=None,
            names=self.names,
            usecols=places if text and len(places) < len(self.names) else None,
            dtype={name: kind for name, kind in dtypes.items() if name not in converted},
            skip_blank_lines=False,
            low_memory=False,
            **self.values,
        )

    def _unrounded(self, text: bytes, floats: pd.Series) -> pd.Series:
        name = floats.name
        words = self._read(text, [name], {name: object})[name].where(floats.notna())
        words = words.str.replace(self.values.get("thousands", "_"), "", regex=False)
        whole = [int(w) if isinstance(w, str) and _INTEGER.fullmatch(w) else None for w in words]
        if all(number is None or abs(number) <= EXACT for number in whole):
            return floats
        if whole.count(None) > floats.isna().sum():
            raise rounding(name)
        return integers(whole)

    def _unreadable(
        self, text: bytes, dtypes: dict[Any, Any], file: File, error: Exception
    ) -> DataError:
        for name in (name for name in self.kept if name in dtypes):
            try:
                self._read(text, [name], {name: dtypes[name]})
            except (TypeError, ValueError, OverflowError) as own:
                return DataError(
                    f"Column {name!r} of {file} does not fit its dtype: {own}. Pass another (for "
                    "integers with gaps, 'Int64'), or name the marks of a gap with na_values=[...]."
                )
        return DataError(f"pandas cannot read {file} with {', '.join(self.values)}: {error}.")


def _joined(fields: list[str]) -> str:
    """Several times as fast as csv.writer, since few rows need quotes."""
    line = ",".join(fields)
    if line.count(",") < len(fields) and not ('"' in line or "\n" in line or "\r" in line):
        return line or '""'
    return ",".join('"' + field.replace('"', '""') + '"' if field else "" for field in fields)


def _trimmed(header: list[str]) -> list[str]:
    names = [name.strip() for name in header]
    while names and not names[-1]:
        names.pop()
    return names


def _without_last(records: Iterable[Record], count: int) -> Iterator[Record]:
    held: deque[Record] = deque()
    for record in records:
        held.append(record)
        if len(held) > count:
            yield held.popleft()


def _is_narrow(kind: Any) -> bool:
    dtype = pd.api.types.pandas_dtype(kind)
    return dtype.kind in "iu" and dtype.name.islower() and dtype.name[-2:] != "64"


def column_names(header: list[str]) -> list[str]:
    """As pandas names repeated and empty ones."""
    return list(pd.read_csv(io.StringIO(_joined(header)), nrows=0, skip_blank_lines=False))

"""JSON files: lines of objects, an array of them, or one of pandas' layouts."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from learn.errors import ArgumentError, DataError
from orca.data.pandas._dtypes import EXACT, integers
from orca.data.pandas._files import File
from orca.data.pandas._format import Limit, Piece, gathered
from orca.data.pandas._keywords import Keywords
from orca.data.pandas._opening import Decoding
from orca.data.pandas._reading import Reading
from orca.data.pandas._shaping import Shaping

_FILLED = re.compile(r"\S")
_ORIENTS = ("records", "columns", "index", "split", "values", "table")
_SPARKS = (
    *("schema", "primitivesAsString", "prefersDecimal", "dropFieldIfAllNull", "samplingRatio"),
    *("dateFormat", "timestampFormat", "timestampNTZFormat", "inferTimestamp", "timeZone"),
    *("allowComments", "allowUnquotedFieldNames", "allowSingleQuotes", "allowNumericLeadingZeros"),
    *("allowBackslashEscapingAnyCharacter", "allowUnquotedControlChars", "allowNonNumericNumbers"),
    *("mode", "columnNameOfCorruptRecord", "locale"),
)


def plan(paths: Any, keywords: Keywords) -> Reading:
    lines, is_document = keywords.flag("lines"), keywords.flag("multiLine")
    options, shaping = keywords.for_spark(_SPARKS), Shaping.of(keywords, "convert_dates")
    keywords.some(("precise_float", "engine"))  # floats are always exact
    keywords.choice("typ", ("frame",))
    form = Json(
        decoding=keywords.decoding(),
        lines=False if lines is None and is_document else lines,
        orient=keywords.choice("orient", _ORIENTS),
        nrows=keywords.count("nrows"),
        skips_bad_lines=keywords.choice("on_bad_lines", ("error", "skip")) == "skip",
        is_lenient=bool(options),
        first_name=str if keywords.backend == "spark" else int,
    )
    if options and (shaping.dates or (form.orient not in (None, "records") and not lines)):
        raise ArgumentError(
            f"With {', '.join(options)}, Spark's parser reads the files, and it has neither "
            "orient nor convert_dates. Pass one or the other."
        )
    names = keywords.names()
    return Reading(keywords.files(paths), form, shaping, options, names=names)


@dataclass(frozen=True, kw_only=True)
class Json:
    """A piece holds each row as the text of one object."""

    is_text: ClassVar[bool] = False

    decoding: Decoding
    lines: bool | None  # None: as each file has it
    orient: str | None
    nrows: int | None
    skips_bad_lines: bool
    is_lenient: bool  # Spark's parser will judge the text
    first_name: type  # of columns that have only positions

    def cut(self, file: File, limit: Limit) -> Iterator[Piece]:
        return gathered(file, islice(self._rows(file), self.nrows), limit)

    def parse(self, piece: Piece, unconverted: Collection[Any]) -> pd.DataFrame:
        rows = json.loads(f"[{','.join(piece.content)}]")
        columns = {
            name: _column([row.get(name) for row in rows], name in unconverted)
            for name in dict.fromkeys(chain.from_iterable(rows))
        }
        frame = pd.DataFrame(columns, index=pd.RangeIndex(len(rows)))
        return frame.rename(columns=self.first_name) if self.orient == "values" else frame

    def _rows(self, file: File) -> Iterator[str]:
        numbered = enumerate(self.decoding.lines(file), 1)
        filled = ((number, line) for number, line in numbered if line.strip())
        start = list(islice(filled, 2))
        if not start:
            return
        if self._has_lines([line.strip() for _, line in start]):
            yield from self._of_lines(chain(start, filled), file)
            return
        text = "".join(self.decoding.lines(file))
        if self.is_lenient:
            yield text
            return
        for value in _values(text, file):
            yield from map(json.dumps, self._of_document(value, file))

    def _has_lines(self, start: list[str]) -> bool:
        if start[0].startswith("["):  # an array is never a row, whatever `lines` says
            return False
        if self.lines is not None:
            return self.lines
        return len(start) == 2 and (start[0].endswith("}") or start[1].startswith("{"))

    def _of_lines(self, lines: Iterator[tuple[int, str]], file: File) -> Iterator[str]:
        for number, line in lines:
            try:
                if self.is_lenient or isinstance(_DECODER.decode(line), dict):
                    yield line
                    continue
                fault = "it is not an object, {...}"
            except ValueError as error:
                fault = _fault(error)
            if not self.skips_bad_lines:
                raise DataError(
                    f"Line {number} of {file} is not a row of JSON: {fault}. Mend it, or pass "
                    "on_bad_lines='skip' to drop such lines. If one value spans several lines, "
                    "pass lines=False."
                )

    def _of_document(self, value: Any, file: File) -> list[dict[Any, Any]]:
        orient = self.orient
        if isinstance(value, dict) and orient is None:
            if value and (
                all(isinstance(member, dict | list) for member in value.values())
                or any(_is_rows(member) for member in value.values() if member)
            ):
                raise DataError(
                    f"{file} holds one object, which may be a row or a whole table. For a row, "
                    "pass orient='records'. For {column: values}, pass orient='columns', or for "
                    "pandas' other layouts 'index', 'split' or 'table'."
                )
            return [value]
        try:
            rows = _laid_out(value, orient)
        except (AttributeError, KeyError, TypeError, ValueError):
            rows = None
        if not _is_rows(rows):
            raise DataError(
                f"{file} does not hold rows as orient={orient or 'records'!r} has them. Save an "
                "object for each row, or pass its orient: for an array of arrays, orient='values'."
            )
        return rows


def _laid_out(value: Any, orient: str | None) -> Any:
    if orient == "values":
        return [dict(enumerate(row)) if isinstance(row, list) else None for row in value]
    if isinstance(value, list):
        return value
    if orient == "split":
        rows = [dict(zip(value["columns"], row, strict=True)) for row in value["data"]]
        return _labelled(value.get("index", range(len(rows))), rows)
    if orient == "table":
        return value["data"]
    if orient == "index":
        return _labelled(list(value), list(value.values()))
    if orient == "columns":
        if all(isinstance(column, list) for column in value.values()):
            return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
        labels = dict.fromkeys(label for column in value.values() for label in column)
        rows = [{name: column.get(label) for name, column in value.items()} for label in labels]
        return _labelled(list(labels), rows)
    return [value]


def _labelled(labels: Sequence[Any], rows: list[Any]) -> list[Any]:
    """Labels other than 0, 1, ... are data, and become a column as with `reset_index`."""
    if all(str(label) == str(place) for place, label in enumerate(labels)):
        return rows
    name = "level_0" if any("index" in row for row in rows) else "index"
    return [{name: label} | row for label, row in zip(labels, rows, strict=True)]


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(row, dict) for row in value)


def _values(text: str, file: File) -> Iterator[Any]:
    """One, or several in a row, as jq writes them."""
    end = 0
    while start := _FILLED.search(text, end):
        try:
            value, end = _DECODER.raw_decode(text, start.start())
        except ValueError as error:
            line = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            raise DataError(
                f"{file} is not valid JSON{line}: {_fault(error)}. Mend it. JSON has no comments, "
                "single quotes or commas before a closing bracket."
            ) from None
        yield value


def _fault(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg} (column {error.colno})"
    return str(error)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"an object has the key {max(members, key=keys.count)!r} twice")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _column(values: list[Any], is_unconverted: bool) -> pd.Series:
    kinds = set(map(type, values)) - {type(None)}
    if not kinds:
        return pd.Series(np.nan, index=range(len(values)))
    is_large = int in kinds and any(type(v) is int and abs(v) > EXACT for v in values)
    if is_large and kinds == {int} and None in values and not is_unconverted:
        return integers(values)
    is_mixed = len(kinds) > 1 and (is_large or kinds != {int, float})
    try:
        return pd.Series(values, dtype=object if is_unconverted or is_mixed else None)
    except UnicodeEncodeError:  # half of an emoji, which Arrow's strings cannot hold
        return pd.Series(values, dtype=object)

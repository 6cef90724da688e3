"""Reads JSON files: lines of objects, an array of objects, or one of pandas' layouts.

Python's `json` module parses them. `pandas.read_json` would guess numbers and dates from text,
round large integers that have nulls, and accept a repeated key.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd

from learn.errors import ArgumentError, DataError
from orca.data._shards.frames.schema import MAX_EXACT_INTEGER
from orca.data.pandas._columns import ColumnOptions, cast
from orca.data.pandas._files import DataFile, Encoding
from orca.data.pandas._keywords import Keywords
from orca.data.pandas._request import ChunkLimit, Format, ReadRequest
from orca.data.pandas._schema import exact_integers

_NON_SPACE = re.compile(r"\S")
_ORIENTS = ("records", "columns", "index", "split", "values", "table")
_SPARK_OPTIONS = (
    *("schema", "primitivesAsString", "prefersDecimal", "dropFieldIfAllNull", "samplingRatio"),
    *("dateFormat", "timestampFormat", "timestampNTZFormat", "inferTimestamp", "timeZone"),
    *("allowComments", "allowUnquotedFieldNames", "allowSingleQuotes", "allowNumericLeadingZeros"),
    *("allowBackslashEscapingAnyCharacter", "allowUnquotedControlChars", "allowNonNumericNumbers"),
    *("mode", "columnNameOfCorruptRecord", "locale"),
)


def make_request(paths: Any, keywords: Keywords) -> ReadRequest[JsonFormat]:
    lines, is_multiline = keywords.flag("lines"), keywords.flag("multiLine")
    spark_options = keywords.spark_options(_SPARK_OPTIONS)
    options = ColumnOptions.of(keywords, "convert_dates")
    keywords.pop_all(("precise_float", "engine"))  # Floats are always parsed exactly.
    keywords.choice("typ", ("frame",))
    file_format = JsonFormat(
        encoding=keywords.encoding(),
        lines=False if lines is None and is_multiline else lines,
        orient=keywords.choice("orient", _ORIENTS),
        nrows=keywords.count("nrows"),
        skips_bad_lines=keywords.choice("on_bad_lines", ("error", "skip")) == "skip",
        position_type=str if keywords.backend == "spark" else int,
    )
    has_orient = file_format.orient not in (None, "records") and not lines
    if spark_options and (options.dates or has_orient):
        raise ArgumentError(
            f"With {', '.join(spark_options)}, Spark's parser reads the files, and it supports "
            "neither orient nor convert_dates. Leave out either Spark's options or those of "
            "pandas."
        )
    names = keywords.column_names()
    return ReadRequest(keywords.files(paths), file_format, options, spark_options, names=names)


@dataclass(frozen=True, kw_only=True)
class JsonFormat(Format):
    encoding: Encoding
    lines: bool | None  # None lets each file's first two lines decide.
    orient: str | None
    nrows: int | None
    skips_bad_lines: bool
    position_type: type  # The columns of orient="values" are named by their positions.

    def read(
        self, file: DataFile, limit: ChunkLimit, dtypes: dict[Any, Any]
    ) -> Iterator[pd.DataFrame]:
        for rows in limit.batches(islice(self._sized_rows(file), self.nrows)):
            columns = {}
            for name in dict.fromkeys(chain.from_iterable(rows)):
                values = [row.get(name) for row in rows]
                if name in dtypes:
                    columns[name] = cast(pd.Series(values, dtype=object, name=name), dtypes[name])
                else:
                    columns[name] = _infer_column(values)
            yield pd.DataFrame(columns, index=pd.RangeIndex(len(rows)))

    def unparsed_rows(self, file: DataFile) -> Iterator[str]:
        """Yields text for Spark's parser: each line of JSON lines, or else the whole document."""
        return (text for _, text in islice(self._texts(file), self.nrows))

    def _texts(self, file: DataFile) -> Iterator[tuple[int | None, str]]:
        """Yields each line of JSON lines with its number, or else None and the whole document."""
        with self.encoding.open(file) as lines:
            start = list(islice(filter(None, map(str.strip, lines)), 2))
        with self.encoding.open(file) as lines:
            if start and self._has_lines(start):
                yield from ((lines.line_number, line) for line in lines if line.strip())
            elif start:
                yield None, "".join(lines)

    def _has_lines(self, start: list[str]) -> bool:
        if start[0].startswith("["):  # An array is never a row, whatever `lines` says.
            return False
        if self.lines is not None:
            return self.lines
        return len(start) == 2 and (start[0].endswith("}") or start[1].startswith("{"))

    def _sized_rows(self, file: DataFile) -> Iterator[tuple[dict[Any, Any], float]]:
        """Yields each row with its share of the file's characters."""
        for line_number, text in self._texts(file):
            if line_number is None:
                values = _parse_values(text, file)
                rows = [row for value in values for row in self._to_rows(value, file)]
                yield from ((row, len(text) / len(rows)) for row in rows)
                continue
            try:
                if not isinstance(row := _DECODER.decode(text), dict):
                    raise ValueError("it is not an object, {...}")
                yield row, len(text)
            except ValueError as error:
                if not self.skips_bad_lines:
                    raise DataError(
                        f"Line {line_number} of {file} is not a row of JSON: {_describe(error)}. "
                        "Correct that line, or pass on_bad_lines='skip' to drop such lines. If "
                        "one value spans several lines, pass lines=False."
                    ) from None

    def _to_rows(self, value: Any, file: DataFile) -> list[dict[Any, Any]]:
        if isinstance(value, dict) and value and self.orient is None:
            members = value.values()
            is_nested = all(isinstance(member, dict | list) for member in members)
            if is_nested or any(_is_list_of_objects(member) for member in members if member):
                raise DataError(
                    f"{file} holds one object, which may be a row or a whole table. For a row, "
                    "pass orient='records'. For {column: values}, pass orient='columns', or for "
                    "pandas' other layouts 'index', 'split' or 'table'."
                )
        try:
            rows = self._apply_orient(value)
        except (AttributeError, KeyError, TypeError, ValueError):
            rows = None
        if not _is_list_of_objects(rows):
            raise DataError(
                f"{file} does not hold rows as orient={self.orient or 'records'!r} expects them. "
                "Save an object for each row, or pass the orient that the file has, such as "
                "orient='values' for an array of arrays."
            )
        return rows

    def _apply_orient(self, value: Any) -> Any:
        if self.orient == "values":
            if not all(isinstance(row, list) for row in value):
                raise TypeError
            return [{self.position_type(n): cell for n, cell in enumerate(row)} for row in value]
        if isinstance(value, list):
            return value
        if self.orient == "split":
            rows = _zip_rows(value["columns"], value["data"])
            return _add_labels(value.get("index", range(len(rows))), rows)
        if self.orient == "table":
            return value["data"]
        if self.orient == "index":
            return _add_labels(list(value), list(value.values()))
        if self.orient == "columns":
            if all(isinstance(column, list) for column in value.values()):
                return _zip_rows(value, zip(*value.values(), strict=True))
            labels = list(dict.fromkeys(label for column in value.values() for label in column))
            rows = [{name: cells.get(label) for name, cells in value.items()} for label in labels]
            return _add_labels(labels, rows)
        return [value]


def _zip_rows(names: Iterable[Any], rows: Iterable[Any]) -> list[dict[Any, Any]]:
    return [dict(zip(names, row, strict=True)) for row in rows]


def _add_labels(labels: Sequence[Any], rows: list[Any]) -> list[Any]:
    """Makes the row labels a column as `reset_index` does, unless they are just 0, 1, 2..."""
    if all(str(label) == str(position) for position, label in enumerate(labels)):
        return rows
    name = "level_0" if any("index" in row for row in rows) else "index"
    return [{name: label} | row for label, row in zip(labels, rows, strict=True)]


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(row, dict) for row in value)


def _parse_values(text: str, file: DataFile) -> Iterator[Any]:
    """Yields a document's one value, or several that follow each other as jq writes them."""
    end = 0
    while start := _NON_SPACE.search(text, end):
        try:
            value, end = _DECODER.raw_decode(text, start.start())
        except ValueError as error:
            line = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            raise DataError(
                f"{file} is not valid JSON{line}: {_describe(error)}. Correct the file. JSON "
                "allows no comments, single quotes or commas before a closing bracket."
            ) from None
        yield value


def _describe(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg} (column {error.colno})"
    return str(error)


def _object_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"an object has the key {max(members, key=keys.count)!r} twice")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_object_without_repeats)


def _infer_column(values: list[Any]) -> pd.Series:
    types = set(map(type, values)) - {type(None)}
    if not types:
        return pd.Series(np.nan, index=range(len(values)))
    is_large = int in types and any(type(v) is int and abs(v) > MAX_EXACT_INTEGER for v in values)
    if is_large and types == {int} and None in values:
        return exact_integers(values)
    is_mixed = len(types) > 1 and (is_large or types != {int, float})
    try:
        return pd.Series(values, dtype=object if is_mixed else None)
    except UnicodeEncodeError:  # Arrow's strings cannot hold half of a surrogate pair.
        return pd.Series(values, dtype=object)

"""Turns read_csv's keywords, pandas' and Spark's alike, and a file's head into a way to read."""

from __future__ import annotations

import csv
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pandas.api.types import is_integer, is_list_like, pandas_dtype

from learn.errors import ArgumentError, DataError
from orca.data.pandas._csv import Csv, column_names
from orca.data.pandas._csv_cells import typed_places
from orca.data.pandas._csv_head import Head
from orca.data.pandas._csv_records import Dialect, is_blank
from orca.data.pandas._files import File
from orca.data.pandas._keywords import Keywords
from orca.data.pandas._opening import Decoding
from orca.data.pandas._reading import Reading
from orca.data.pandas._shaping import Shaping, named

_VALUES = (
    *("na_values", "keep_default_na", "na_filter", "true_values", "false_values"),
    *("decimal", "thousands", "float_precision", "converters", "dtype_backend"),
)
_SPARKS = (
    *("schema", "dateFormat", "timestampFormat", "timestampNTZFormat", "timeZone", "locale"),
    *("preferDate", "enableDateTimeParsingFallback", "samplingRatio"),
    *("nanValue", "positiveInf", "negativeInf"),
)
# They tune a parser, and change no value.
_TUNING = ("engine", "low_memory", "memory_map", "cache_dates", "maxColumns", "maxCharsPerColumn")
_ROW_NAMES = "Unnamed: row names"  # as an index, it loses such a name
_MODES = {"FAILFAST": "error", "DROPMALFORMED": "skip", "PERMISSIVE": "fit"}


def plan(paths: Any, keywords: Keywords) -> Reading:
    header_row, is_header_given = _header(keywords)
    names = keywords.names()
    if names is not None and not is_header_given:
        header_row = None
    sep, skiprows = _separator(keywords), keywords.take("skiprows")
    strips = keywords.flag("skipinitialspace", "ignoreLeadingWhiteSpace")
    dialect, decoding = _dialect(keywords, sep, skiprows, bool(strips)), keywords.decoding()
    shaping, values = Shaping.of(keywords, "parse_dates"), keywords.some(_VALUES)
    options, null = keywords.for_spark(_SPARKS), keywords.take("nullValue")
    mode = keywords.choice("mode", _MODES)
    bad_lines = keywords.choice("on_bad_lines", _MODES.values()) or _MODES[mode or "FAILFAST"]
    keeps_blanks = not keywords.flag("skip_blank_lines", default=True)
    skipfooter, nrows = keywords.count("skipfooter") or 0, keywords.count("nrows")
    infers = keywords.flag("inferSchema", default=True)
    keywords.flag("multiLine")  # a quoted line break is always read
    keywords.some(_TUNING)
    if options:
        _refuse_mixing(options, values, shaping)
        options |= {"nullValue": null, "mode": mode, "inferSchema": infers}
    elif not infers and shaping.dtype is None:
        shaping = replace(shaping, dtype=str)
    files = keywords.files(paths)

    has_header = header_row is not None
    head = _first_head(files, decoding, dialect, header_row or 0)
    if sep is None:
        head.refuse_json()
        found = head.separator(dialect, has_header=has_header, is_sure=is_header_given)
        dialect = replace(dialect, sep=found)
    elif names is None or len(names) > 1:
        head.refuse_one_column(dialect)
    if not (rows := [fields for _, fields in head.records(dialect)]):
        for _ in dialect.records(decoding.lines(head.file), head.file):
            pass  # a faulty quote is the likelier cause
        raise DataError(f"{head.file} has no row to start from. Check header and skiprows.")
    if strips is None:
        head.refuse_spaced_quotes(dialect)
    has_row_names = (
        has_header and len(names or rows[0]) == len(rows[0]) and head.lacks_first_name(dialect)
    )
    if has_row_names and shaping.index_col not in (0, [0]):
        if bad_lines == "error":
            head.refuse_row_names(dialect)
        has_row_names = False
    if not (has_header and names) and not has_row_names:
        is_sure = skiprows is not None or (has_header and is_header_given)
        head.refuse_title(dialect, has_header=has_header, is_sure=is_sure)
    if has_header and not is_header_given and not has_row_names:
        head.refuse_data_as_header(dialect)
    if has_header and strips is None and names is None:
        head.refuse_spaced_names(dialect)
    if not has_header and rows[0] == names:
        raise DataError(f"{head.file} begins with the given names. Pass header=0 with them.")

    width = len(rows[0])
    while width > 1 and not any("".join(row[width - 1 :]).strip() for row in rows) and has_header:
        width -= 1  # a separator at the end of every line
    is_renamed = names is not None
    if names is None and has_header:
        names = column_names(rows[0][:width])
    elif names is None:
        names = [str(place) if keywords.backend == "spark" else place for place in range(width)]
    elif len(names) < width and is_list_like(shaping.usecols):
        names = _spread(names, list(shaping.usecols), width)
    if has_row_names:
        names = [_ROW_NAMES, *names]
        if is_list_like(shaping.usecols):
            shaping = replace(shaping, usecols=[_ROW_NAMES, *shaping.usecols])
        elif callable(chosen := shaping.usecols):
            shaping = replace(shaping, usecols=[_ROW_NAMES, *filter(chosen, names[1:])])

    columns = [*names, *(key for key in dict(head.file.keys) if key not in names)]
    if "converters" in values:
        if not isinstance(values["converters"], Mapping):
            raise ArgumentError("converters must be a dict from columns to functions.")
        keys = named(list(values["converters"]), names, "converters")
        shaping = replace(shaping, converted=frozenset(keys))
        values["converters"] = dict(zip(keys, values["converters"].values(), strict=True))
    if null is not None:
        values["na_values"] = _with_null(values.get("na_values"), null, names)
    kept = set(shaping.kept(columns))
    shaping.index(columns)
    dtypes = shaping.dtypes(columns) | dict.fromkeys(shaping.date_columns(columns), str)
    # pandas' parser takes no dtype of times, so those are converted from text.
    dtypes |= {name: str for name, kind in dtypes.items() if pandas_dtype(kind).kind in "mM"}
    form = Csv(
        decoding=decoding,
        dialect=dialect,
        header_row=header_row,
        header=rows[0] if has_header else None,
        typed=typed_places(rows[0], rows[1:], _gaps(values.get("na_values"))),
        has_row_names=has_row_names,
        first=head.file,
        first_width=min(width, len(names)),
        names=names,
        is_renamed=is_renamed,
        kept=[name for name in names if name in kept] or names[:1],
        dtypes={name: kind for name, kind in dtypes.items() if name in names},
        values=values,
        bad_lines=bad_lines,
        keeps_blanks=keeps_blanks,
        skipfooter=skipfooter,
        nrows=nrows,
    )
    return Reading(files, form, shaping, options, columns)


def _header(keywords: Keywords) -> tuple[int | None, bool]:
    """Its row, and whether the caller has said so."""
    is_none, header = keywords.is_none("header"), keywords.take("header", default="infer")
    if is_none or header is False or header == "false":
        return None, True
    if header is True or header in ("true", "infer"):
        return 0, header != "infer"
    if not is_integer(header) or header < 0:
        raise ArgumentError(f"header must be a row's number, None or 'infer', not {header!r}.")
    return int(header), True


def _separator(keywords: Keywords) -> str | None:
    sep = keywords.take("sep", "delimiter")
    if keywords.flag("delim_whitespace"):
        return r"\s+"
    if sep is not None and (not isinstance(sep, str) or not sep or set(sep) & set("\r\n")):
        raise ArgumentError(f"sep must be one or more characters of a line, not {sep!r}.")
    return "\t" if sep == r"\t" else sep


def _dialect(keywords: Keywords, sep: str | None, skiprows: Any, strips: bool) -> Dialect:
    marks = {
        "quotechar": keywords.take("quotechar", "quote", default='"'),
        "escapechar": keywords.take("escapechar", "escape", default=""),
        "comment": keywords.take("comment", default=""),
    }
    for name, mark in marks.items():
        if not isinstance(mark, str) or len(mark) > 1 or mark in (sep or ",", "\n", "\r"):
            raise ArgumentError(f"{name} must be one character other than sep, not {mark!r}.")
    quote, escape, comment = (mark.strip("\0") or None for mark in marks.values())
    quoting = keywords.choice("quoting", (csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE))
    if quoting == csv.QUOTE_NONE:
        quote = None
    if is_list_like(skiprows):
        skiprows = frozenset(skiprows)
    elif skiprows is not None and not callable(skiprows):
        if not is_integer(skiprows) or skiprows < 0:
            raise ArgumentError(
                f"skiprows must be a count, a list or a function, not {skiprows!r}."
            )
        skiprows = int(skiprows)
    as_pandas = keywords.backend == "pandas"
    return Dialect(
        sep=sep or ",",
        is_pattern=sep == r"\s+" or (as_pandas and _is_pattern(sep or ",")),
        quote=quote,
        escape=None if escape == quote else escape,  # Spark's way to ask for ""
        doublequote=keywords.flag("doublequote", default=True),
        comment=comment,
        as_pandas=as_pandas,
        strips_left=strips,
        strips_right=keywords.flag("ignoreTrailingWhiteSpace", default=False),
        skiprows=skiprows or 0,
    )


def _is_pattern(sep: str) -> bool:
    try:
        return len(sep) > 1 and bool(set(sep) & set(r"\[|+*?(")) and not re.match(sep, "")
    except re.error:
        return False


def _first_head(files: list[File], decoding: Decoding, dialect: Dialect, above: int) -> Head:
    for file in files:
        head = Head.of(file, decoding, dialect, above)
        if not is_blank(head.lines or [" "]):
            return head
    raise DataError(f"{files[0]} holds no data, only blank lines. Check the path.")


def _spread(names: list[Any], usecols: list[Any], width: int) -> list[Any]:
    """pandas lets `names` name only the columns that usecols takes by position."""
    if len(names) != len(usecols) or not all(map(is_integer, usecols)):
        return names
    given = dict(zip(sorted(usecols), names, strict=True))
    return [given.get(place, f"Unnamed: {place}") for place in range(width)]


def _gaps(na_values: Any) -> set[str]:
    if not is_list_like(na_values):
        return {str(na_values)}
    parts = na_values.values() if isinstance(na_values, Mapping) else na_values
    return {gap for part in parts for gap in _gaps(part)}


def _with_null(na_values: Any, null: str, names: list[Any]) -> Any:
    if isinstance(na_values, Mapping):
        return {name: _with_null(na_values.get(name), null, names) for name in names}
    if na_values is None:
        return [null]
    return [*(na_values if is_list_like(na_values) else [na_values]), null]


def _refuse_mixing(options: dict[str, Any], values: dict[str, Any], shaping: Shaping) -> None:
    if clashing := [*values, *(["parse_dates"] if shaping.dates else [])]:
        raise ArgumentError(
            f"With {', '.join(options)}, Spark's parser converts the values, and it has no "
            f"{', '.join(clashing)}. Pass one or the other."
        )

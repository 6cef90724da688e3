"""Turns read_csv's keywords, pandas' and Spark's alike, and the first rows into a `ReadRequest`."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_integer, is_list_like, pandas_dtype

from learn.errors import ArgumentError, DataError
from orca.data.pandas._columns import ColumnOptions, resolve_names
from orca.data.pandas._csv.dialect import Dialect, num_filled
from orca.data.pandas._csv.header import typed_positions
from orca.data.pandas._csv.reader import CsvFormat, join_fields
from orca.data.pandas._csv.sample import Sample
from orca.data.pandas._keywords import Keywords
from orca.data.pandas._request import ReadRequest

# These go to pandas as they are.
_PANDAS_OPTIONS = (
    *("na_values", "keep_default_na", "na_filter", "true_values", "false_values"),
    *("decimal", "thousands", "float_precision", "converters", "dtype_backend"),
)
_SPARK_OPTIONS = (
    *("schema", "dateFormat", "timestampFormat", "timestampNTZFormat", "timeZone", "locale"),
    *("preferDate", "enableDateTimeParsingFallback", "samplingRatio"),
    *("nanValue", "positiveInf", "negativeInf"),
)
# These only tune a parser, and change no value.
_IGNORED = ("engine", "low_memory", "memory_map", "cache_dates", "maxColumns", "maxCharsPerColumn")
_SPARK_MODES = {"FAILFAST": "error", "DROPMALFORMED": "skip", "PERMISSIVE": "fit"}
_ROW_NAMES = "Unnamed: row names"  # An index loses a name that starts with "Unnamed: ".


def make_request(paths: Any, keywords: Keywords) -> ReadRequest[CsvFormat]:
    given_names = keywords.column_names()
    header_row, is_header_given = _pop_header(keywords, has_names=given_names is not None)
    sep, skiprows = _pop_sep(keywords), keywords.pop("skiprows")
    strip_left = keywords.flag("skipinitialspace", "ignoreLeadingWhiteSpace")
    dialect, encoding = (
        Dialect.of(keywords, sep or ",", skiprows, bool(strip_left)),
        keywords.encoding(),
    )
    options = ColumnOptions.of(keywords, "parse_dates")
    pandas_options = keywords.pop_all(_PANDAS_OPTIONS)
    spark_options = keywords.spark_options(_SPARK_OPTIONS)
    null_value, infer_schema = keywords.pop("nullValue"), keywords.flag("inferSchema", default=True)
    mode = keywords.choice("mode", _SPARK_MODES)
    on_bad_lines = keywords.choice("on_bad_lines", _SPARK_MODES.values())
    on_bad_lines = on_bad_lines or _SPARK_MODES[mode or "FAILFAST"]
    skip_blank_lines = keywords.flag("skip_blank_lines", default=True)
    skipfooter, nrows = keywords.count("skipfooter") or 0, keywords.count("nrows")
    keywords.flag("multiLine")  # A line break within quotes is always read.
    keywords.pop_all(_IGNORED)
    if spark_options:
        _check_not_mixed(spark_options, pandas_options, options)
        shared = {"nullValue": null_value, "mode": mode, "inferSchema": infer_schema}
        spark_options |= {name: value for name, value in shared.items() if value is not None}
    elif not infer_schema and options.dtype is None:
        options = replace(options, dtype=str)
    files = keywords.files(paths)

    # Each check of the first rows is left out if a keyword has already settled its question.
    sample = Sample.of(files, encoding, dialect, header_row)
    if sep is None:
        sample = sample.with_sep(sample.infer_sep(is_header_given=is_header_given))
    elif given_names is None or len(given_names) > 1:
        sample.check_sep()
    if not (rows := sample.rows):
        with encoding.open(sample.file) as lines:
            deque(sample.dialect.records(lines), 0)  # This reports a faulty quote, if that is why.
        raise DataError(f"{sample.file} has no row to start from. Check header and skiprows.")
    if strip_left is None:
        sample.check_no_space_before_quotes()
    names_fit_header = sample.has_header and len(given_names or rows[0]) == len(rows[0])
    has_row_names = names_fit_header and sample.has_row_names()
    if has_row_names and options.index_col not in (0, [0]):
        if on_bad_lines == "error":
            raise sample.row_names_error()
        has_row_names = False
    if not (has_row_names or (sample.has_header and given_names)):
        is_start_given = skiprows is not None or (sample.has_header and is_header_given)
        sample.check_no_title(is_start_given=is_start_given)
    if sample.has_header and not (is_header_given or has_row_names):
        sample.check_header_is_not_data()
    if sample.has_header and strip_left is None and given_names is None:
        sample.check_no_space_before_names()
    if not sample.has_header and rows[0] == given_names:
        raise DataError(
            f"{sample.file} begins with the given names, so its header would be read as a row of "
            "data. Pass header=0 together with names=."
        )

    names = _field_names(sample, given_names, options.usecols, keywords.backend)
    if has_row_names:
        if options.usecols is not None:
            options = replace(options, usecols=_with_row_names(options.usecols, names))
        names = [_ROW_NAMES, *names]
    columns = [*names, *(name for name in sample.file.folder_columns if name not in names)]
    if "converters" in pandas_options:
        pandas_options["converters"] = _converters_by_name(pandas_options["converters"], names)
        options = replace(options, converters=frozenset(pandas_options["converters"]))
    if null_value is not None:
        pandas_options["na_values"] = _add_null(pandas_options.get("na_values"), null_value, names)
    selected = set(options.select(columns))
    options.index(columns)  # This refuses a wrong index_col before any job runs.
    dtypes = options.dtypes(columns) | dict.fromkeys(options.date_columns(columns), str)
    na_values = _flatten(pandas_options.get("na_values"))
    file_format = CsvFormat(
        encoding=encoding,
        dialect=sample.dialect,
        header_row=header_row,
        first_file=sample.file,
        first_header=rows[0] if sample.has_header else [],
        first_width=min(len(rows[0]), len(names)),
        typed_positions=typed_positions(rows[0], rows[1:], na_values),
        has_row_names=has_row_names,
        names=names,
        has_given_names=given_names is not None,
        selected=[name for name in names if name in selected] or names[:1],
        dtypes={name: _parser_dtype(dtype) for name, dtype in dtypes.items() if name in names},
        pandas_options=pandas_options,
        on_bad_lines=on_bad_lines,
        skip_blank_lines=skip_blank_lines,
        skipfooter=skipfooter,
        nrows=nrows,
    )
    return ReadRequest(files, file_format, options, spark_options, columns)


def _pop_header(keywords: Keywords, *, has_names: bool) -> tuple[int | None, bool]:
    """Returns the number of the header's row, and whether the user has chosen it."""
    is_none = keywords.unused.get("header", "infer") is None
    header = keywords.pop("header", default="infer")
    if is_none or header is False or header == "false":
        return None, True
    if header == "infer":
        return None if has_names else 0, False
    if header is True or header == "true":
        return 0, True
    if not is_integer(header) or header < 0:
        raise ArgumentError(f"header must be a row's number, None or 'infer', not {header!r}.")
    return int(header), True


def _pop_sep(keywords: Keywords) -> str | None:
    sep = keywords.pop("sep", "delimiter")
    if keywords.flag("delim_whitespace"):
        return r"\s+"
    if sep is not None and (not isinstance(sep, str) or not sep or set(sep) & set("\r\n")):
        raise ArgumentError(f"sep must be one or more characters of a line, not {sep!r}.")
    return "\t" if sep == r"\t" else sep


def _check_not_mixed(
    spark_options: dict[str, Any], pandas_options: dict[str, Any], options: ColumnOptions
) -> None:
    if pandas_only := [*pandas_options, *(["parse_dates"] if options.dates else [])]:
        raise ArgumentError(
            f"With {', '.join(spark_options)}, Spark's parser converts the values, and it does "
            f"not support {', '.join(pandas_only)}. Leave out either Spark's options or those of "
            "pandas."
        )


def _field_names(sample: Sample, given: list[Any] | None, usecols: Any, backend: str) -> list[Any]:
    """Returns a name for each field of a row."""
    rows, width = sample.rows, len(sample.rows[0])
    if sample.has_header:  # Every line may end in a separator.
        width = min(width, max(1, *map(num_filled, rows)))
    if given is None and sample.has_header:
        # pandas renames the empty and the repeated names.
        header = io.StringIO(join_fields(rows[0][:width], ","))
        return list(pd.read_csv(header, nrows=0, skip_blank_lines=False))
    if given is None:
        return [str(position) if backend == "spark" else position for position in range(width)]
    if (
        is_list_like(usecols)
        and len(usecols) == len(given) < width
        and all(map(is_integer, usecols))
    ):
        # As in pandas, `names` may name only the fields that `usecols` selects by position.
        by_position = dict(zip(sorted(usecols), given, strict=True))
        return [by_position.get(position, f"Unnamed: {position}") for position in range(width)]
    return given


def _with_row_names(usecols: Any, names: list[Any]) -> list[Any]:
    if callable(usecols):
        return [_ROW_NAMES, *filter(usecols, names)]
    return [_ROW_NAMES, *(usecols if is_list_like(usecols) else [usecols])]


def _converters_by_name(converters: Any, names: list[Any]) -> dict[Any, Any]:
    if not isinstance(converters, Mapping):
        raise ArgumentError("converters must be a dict from columns to functions.")
    keys = resolve_names(list(converters), names, "converters")
    return dict(zip(keys, converters.values(), strict=True))


def _parser_dtype(requested: Any) -> Any:
    """Returns the dtype that pandas' parser is given. The schema casts it to the requested one."""
    dtype = pandas_dtype(requested)
    if dtype.kind in "mM":
        return str  # The parser takes no dtype of dates or durations.
    if isinstance(dtype, np.dtype) and dtype.kind in "iu" and dtype.itemsize < 8:
        return "int64"  # The parser would wrap a value that is too large.
    return requested


def _add_null(na_values: Any, null_value: str, names: list[Any]) -> Any:
    """Adds Spark's `nullValue` to pandas' `na_values`, for every column."""
    if isinstance(na_values, Mapping):
        return {name: _add_null(na_values.get(name), null_value, names) for name in names}
    if na_values is None:
        return [null_value]
    return [*(na_values if is_list_like(na_values) else [na_values]), null_value]


def _flatten(na_values: Any) -> set[str]:
    if not is_list_like(na_values):
        return {str(na_values)}
    members = na_values.values() if isinstance(na_values, Mapping) else na_values
    return {value for member in members for value in _flatten(member)}

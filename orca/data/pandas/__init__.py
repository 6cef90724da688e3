"""Reads files into XShards of pandas frames.

Spark's executors read the files. Rows keep the order of the files' names, and all shards have the
same columns and dtypes. Every row is checked before a reader returns.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from orca.data.pandas import _job, _json, _keywords, _parquet, _spark_parsers
from orca.data.pandas._csv import options as _csv_options
from ray_context.tracebacks import short_tracebacks

if TYPE_CHECKING:
    from orca.data.shard import SparkXShards

__all__ = ["read_csv", "read_json", "read_parquet"]


@short_tracebacks
def read_csv(file_path: Any, **kwargs: Any) -> SparkXShards:
    """Reads CSV or other delimited text into XShards of pandas frames.

    A file that could be read in more than one way, or that has a malformed row, raises a
    `DataError` that names the argument to pass. Files compressed with gzip, bzip2 or xz are read as
    they are.

    Args:
        file_path: A file, a folder or a list of them, on any store. It is never a pattern. To
            choose among the files of a folder, pass `pathGlobFilter="*.csv"`.
        **kwargs: Keywords of `pandas.read_csv`, such as `sep`, `header`, `names`, `usecols`,
            `dtype`, `na_values` and `parse_dates`, or options of Spark's CSV reader, such as
            `schema`. `skiprows`, `skipfooter` and `nrows` apply to each file. A keyword that is not
            supported is an error.
    """
    request = _csv_options.make_request(file_path, _keywords.Keywords("read_csv", kwargs))
    return _spark_parsers.read_csv(request) if request.spark_options else _job.read(request)


@short_tracebacks
def read_json(file_path: Any, **kwargs: Any) -> SparkXShards:
    """Reads JSON lines, or an array of objects, into XShards of pandas frames.

    Args:
        file_path: A file, a folder or a list of them, on any store. It is never a pattern. To
            choose among the files of a folder, pass `pathGlobFilter="*.json"`.
        **kwargs: Keywords of pandas, such as `lines`, `names`, `usecols`, `dtype` and
            `convert_dates`, or options of Spark's JSON reader, such as `schema`. With `orient`, it
            reads pandas' other layouts. A keyword that is not supported is an error.
    """
    request = _json.make_request(file_path, _keywords.Keywords("read_json", kwargs))
    return _spark_parsers.read_json(request) if request.spark_options else _job.read(request)


@short_tracebacks
def read_parquet(
    file_path: Any, columns: list[str] | None = None, schema: Any = None, **options: Any
) -> SparkXShards:
    """Reads Parquet files into XShards of pandas frames.

    Args:
        file_path: A file, a folder or a list of them, on any store. It is never a pattern. To
            choose among the files of a folder, pass `pathGlobFilter="*.parquet"`.
        columns: The columns to read. By default, all are read.
        schema: A Spark schema, as a `StructType` or a DDL string. With it, Spark reads the files.
        **options: Options of Spark's Parquet reader. Pass `mergeSchema=True` if the files have
            different columns.
    """
    keywords = _keywords.Keywords("read_parquet", options)
    request = _parquet.make_request(file_path, columns, schema, keywords)
    if not request.spark_options:
        with suppress(_parquet.HasSparkTypes):
            return _job.read(request)
    return _spark_parsers.read_parquet(request)

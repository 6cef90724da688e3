"""Reads files into XShards of pandas frames. docs/readers.md describes every keyword.

`file_path` is a file, a folder or a list of them, on any store that `orca.data.storage` reaches.
Rows keep the order of the files' names, and all shards have the same columns and dtypes.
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
    """Reads delimited text. It takes pandas' keywords and Spark's options, and refuses others."""
    request = _csv_options.make_request(file_path, _keywords.Keywords("read_csv", kwargs))
    return _spark_parsers.read_csv(request) if request.spark_options else _job.read(request)


@short_tracebacks
def read_json(file_path: Any, **kwargs: Any) -> SparkXShards:
    """Reads JSON lines, an array of objects, or with `orient`, another of pandas' layouts."""
    request = _json.make_request(file_path, _keywords.Keywords("read_json", kwargs))
    return _spark_parsers.read_json(request) if request.spark_options else _job.read(request)


@short_tracebacks
def read_parquet(
    file_path: Any, columns: list[str] | None = None, schema: Any = None, **options: Any
) -> SparkXShards:
    """Reads Parquet files. `schema` is a Spark schema: a StructType or a DDL string."""
    keywords = _keywords.Keywords("read_parquet", options)
    request = _parquet.make_request(file_path, columns, schema, keywords)
    if not request.spark_options:
        with suppress(_parquet.HasSparkTypes):
            return _job.read(request)
    return _spark_parsers.read_parquet(request)

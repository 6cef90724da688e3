"""Reads files into XShards of pandas frames. docs/readers.md describes every keyword.

`file_path` is a file, a folder or a list of them, on any store of `orca.data.storage`. Rows keep
the order of the files' names, and all shards have the same columns and dtypes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from orca.common import OrcaContext
from orca.data.pandas import _csv_keywords, _job, _json, _parquet
from orca.data.pandas._keywords import Keywords as _Keywords

if TYPE_CHECKING:
    from orca.data.shard import SparkXShards

__all__ = ["read_csv", "read_json", "read_parquet"]


def read_csv(file_path: Any, **kwargs: Any) -> SparkXShards:
    """Delimited text. It takes pandas' keywords and Spark's options, and refuses any others."""
    return _job.run(_csv_keywords.plan(file_path, _keywords("read_csv", kwargs)))


def read_json(file_path: Any, **kwargs: Any) -> SparkXShards:
    """An object on each line, an array of objects, or with `orient`, another of pandas' layouts."""
    return _job.run(_json.plan(file_path, _keywords("read_json", kwargs)))


def read_parquet(
    file_path: Any, columns: list[str] | None = None, schema: Any = None, **options: Any
) -> SparkXShards:
    """`schema` is Spark's: a StructType or a DDL string."""
    return _job.run(_parquet.plan(file_path, columns, schema, _keywords("read_parquet", options)))


def _keywords(reader: str, given: dict[str, Any]) -> _Keywords:
    return _Keywords(reader, OrcaContext.pandas_read_backend, given)

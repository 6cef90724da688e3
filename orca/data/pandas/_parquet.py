"""Reads Parquet files with Arrow."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from learn.errors import ArgumentError, DataError
from orca.data._shards.frames.schema import MAX_EXACT_INTEGER
from orca.data.pandas._columns import ColumnOptions, format_names
from orca.data.pandas._files import DataFile, open_binary
from orca.data.pandas._keywords import Keywords
from orca.data.pandas._request import ChunkLimit, Format, ReadRequest
from orca.data.pandas._schema import exact_integers

_SPARK_OPTIONS = ("datetimeRebaseMode", "int96RebaseMode", "basePath")
_SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"
_HAS_SPARK_TYPES = "orca_has_spark_types"  # a key of `DataFrame.attrs`
_BATCH_ROWS = 8192


class HasSparkTypes(Exception):
    """A file has a user-defined type, such as an ML vector, which only Spark can rebuild."""


def make_request(
    paths: Any, columns: Any, schema: Any, keywords: Keywords
) -> ReadRequest[ParquetFormat]:
    if isinstance(columns, str):
        raise ArgumentError(f"columns must be a list. Pass columns=[{columns!r}].")
    columns = None if columns is None else list(columns)
    spark_options = keywords.pop_all(_SPARK_OPTIONS) | (
        {} if schema is None else {"schema": schema}
    )
    file_format = ParquetFormat(columns, keywords.flag("mergeSchema", default=False))
    keywords.choice("engine", ("auto", "pyarrow"))
    options = ColumnOptions(usecols=columns, keeps_usecols_order=True)
    return ReadRequest(keywords.files(paths), file_format, options, spark_options)


@dataclass(frozen=True)
class ParquetFormat(Format):
    columns: list[str] | None
    merge_schema: bool

    def read(
        self, file: DataFile, limit: ChunkLimit, dtypes: dict[Any, Any]
    ) -> Iterator[pd.DataFrame]:
        with _open_parquet(file) as source:
            schema = source.schema_arrow
            names = [name for name in schema.names if not name.startswith("__index_level_")]
            ranges = _range_indexes(schema, source.metadata.num_rows)
            if b'"udt"' in (schema.metadata or {}).get(_SPARK_SCHEMA_KEY, b""):
                frame = pd.DataFrame(columns=names)
                frame.attrs[_HAS_SPARK_TYPES] = True
                yield frame
                return
            # A file that lacks a requested column is read whole, so that errors can list its own.
            if self.columns and set(self.columns) <= {*names, *ranges, *file.folder_columns}:
                names = [name for name in names if name in self.columns] or names[:1]
            start = 0
            for table in _read_tables(source, names, limit):
                for name, labels in ranges.items():
                    table = table.append_column(
                        name, pa.array(labels[start:][: len(table)], "int64")
                    )
                start += len(table)
                yield _to_frame(table)

    def check_files(self, first_frames: dict[DataFile, pd.DataFrame]) -> None:
        (first, expected), *others = first_frames.items()
        for file, frame in others:
            differing = (set(expected) ^ set(frame)) - {*first.folder_columns, *file.folder_columns}
            if not self.merge_schema and differing & set(self.columns or differing):
                raise DataError(
                    f"The columns differ: {first} has {format_names(expected)}, and {file} has "
                    f"{format_names(frame)}. Pass mergeSchema=True to fill the absent columns "
                    "with missing values, or read the files in separate calls."
                )
        if any(_HAS_SPARK_TYPES in frame.attrs for frame in first_frames.values()):
            raise HasSparkTypes


def _read_tables(source: pq.ParquetFile, names: list[str], limit: ChunkLimit) -> Iterator[pa.Table]:
    batches = source.iter_batches(limit.rows or _BATCH_ROWS, columns=names)
    if limit.rows:
        limit = ChunkLimit(limit.size, 1)  # Each batch already has a chunk's rows.
    for chunk in limit.batches((batch, batch.nbytes) for batch in batches):
        yield pa.Table.from_batches(chunk) if chunk else source.read(names)


def _to_frame(table: pa.Table) -> pd.DataFrame:
    frame = table.to_pandas()
    if levels := [n for n in frame.index.names if n in table.column_names and n not in frame]:
        frame = frame.reset_index(levels)[table.column_names]  # A named index becomes a column.
    frame = frame.reset_index(drop=True)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_integer(column.type) and 0 < column.null_count < len(column):
            bounds = pc.min_max(column).as_py()
            if max(-bounds["min"], bounds["max"]) > MAX_EXACT_INTEGER:
                frame[name] = exact_integers(column.to_pylist())
    return frame


def _range_indexes(schema: pa.Schema, num_rows: int) -> dict[str, range]:
    """Returns the named RangeIndexes, which pandas stores in the metadata and not as columns."""
    indexes = (schema.pandas_metadata or {}).get("index_columns", [])
    ranges = {
        index["name"]: range(index["start"], index["stop"], index["step"])
        for index in indexes
        if isinstance(index, dict) and index["name"] and index["name"] not in schema.names
    }
    return {name: labels for name, labels in ranges.items() if len(labels) == num_rows}


@contextmanager
def _open_parquet(file: DataFile) -> Iterator[pq.ParquetFile]:
    with tempfile.NamedTemporaryFile(prefix="orca-") as copy:
        if not file.location.is_local:  # Arrow needs to seek, and the stores cannot.
            with open_binary(file) as stream:
                shutil.copyfileobj(stream, copy)
            copy.flush()
        try:
            with pa.OSFile(file.location.path if file.location.is_local else copy.name) as handle:
                yield pq.ParquetFile(handle, coerce_int96_timestamp_unit="us")
        except (pa.ArrowException, OSError) as error:
            raise DataError(
                f"{file} cannot be read as Parquet: {str(error).rstrip('. ')}. If a folder holds "
                "other files too, pass pathGlobFilter='*.parquet'."
            ) from None

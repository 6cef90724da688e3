"""Parquet files, through Arrow."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from learn.errors import ArgumentError, DataError
from orca.data.pandas._dtypes import EXACT, integers
from orca.data.pandas._files import File
from orca.data.pandas._format import Limit, Piece
from orca.data.pandas._keywords import Keywords
from orca.data.pandas._opening import opened
from orca.data.pandas._reading import Reading
from orca.data.pandas._shaping import Shaping, listed

_SPARKS = ("datetimeRebaseMode", "int96RebaseMode", "basePath")
_SPARKS_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
_BATCH_ROWS = 8192


def plan(paths: Any, columns: Any, schema: Any, keywords: Keywords) -> Reading:
    if isinstance(columns, str):
        raise ArgumentError(f"columns must be a list. Pass columns=[{columns!r}].")
    options = keywords.some(_SPARKS) | ({} if schema is None else {"schema": schema})
    merges = keywords.flag("mergeSchema", default=False)
    keywords.choice("engine", ("auto", "pyarrow"))
    columns = None if columns is None else list(columns)
    shaping = Shaping(usecols=columns, in_given_order=True)
    return Reading(keywords.files(paths), Parquet(columns, merges), shaping, options)


@dataclass(frozen=True)
class Outline:
    """What a file's footer says."""

    names: list[str]
    has_spark_types: bool  # such as ML vectors, which only Spark can rebuild


@dataclass(frozen=True)
class Parquet:
    is_text: ClassVar[bool] = False

    columns: list[str] | None
    merges: bool

    def cut(self, file: File, limit: Limit) -> Iterator[Piece]:
        with _parquet(file) as source:
            schema = source.schema_arrow
            names = [n for n in schema.names if not n.startswith("__index_level_")]
            is_sparks = b'"udt"' in (schema.metadata or {}).get(_SPARKS_SCHEMA, b"")
            ranges = _named_ranges(schema, source.metadata.num_rows)
            outline = Outline([*names, *ranges], is_sparks)
            wanted = [name for name in names if self.columns is None or name in self.columns]
            wanted = wanted or names[:1]  # for the count of rows
            start = 0
            for table in _tables(source, wanted, limit):
                for name, labels in ranges.items():
                    own = labels[start : start + len(table)]
                    table = table.append_column(name, pa.array(own, pa.int64()))
                start += len(table)
                yield Piece(file, len(table), table, outline)

    def parse(self, piece: Piece, unconverted: Collection[Any]) -> pd.DataFrame:
        table = piece.content
        frame = table.to_pandas()
        if named := [n for n in frame.index.names if n in table.column_names and n not in frame]:
            frame = frame.reset_index(named)[table.column_names]  # a stored index is a column
        frame = frame.reset_index(drop=True)
        for name, column in zip(table.column_names, table.columns, strict=True):
            if pa.types.is_integer(column.type) and 0 < column.null_count < len(column):
                bounds = pc.min_max(column).as_py()
                if max(-bounds["min"], bounds["max"]) > EXACT:
                    frame[name] = integers(column.to_pylist())
        return frame

    def check(self, outlines: dict[File, Outline]) -> None:
        (first, ours), *others = outlines.items()
        for file, theirs in others:
            odd = set(ours.names) ^ set(theirs.names)
            if not self.merges and odd & set(self.columns or odd):
                raise DataError(
                    f"The columns differ: {first} has {listed(ours.names)}, and {file} has "
                    f"{listed(theirs.names)}. Pass mergeSchema=True to fill the gaps with missing "
                    "values, or read the files apart."
                )


def _tables(source: pq.ParquetFile, columns: list[str], limit: Limit) -> Iterator[pa.Table]:
    batches: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in source.iter_batches(int(min(limit.rows, _BATCH_ROWS)), columns=columns):
        if batches and (size >= limit.size or rows + len(batch) > limit.rows):
            yield pa.Table.from_batches(batches)
            batches, rows, size = [], 0, 0
        batches.append(batch)
        rows, size = rows + len(batch), size + batch.nbytes
    yield pa.Table.from_batches(batches) if batches else source.read(columns)


def _named_ranges(schema: pa.Schema, rows: int) -> dict[str, range]:
    """pandas stores an index of evenly spaced integers as a note, and not as a column."""
    notes = (schema.pandas_metadata or {}).get("index_columns", [])
    ranges = {
        note["name"]: range(note["start"], note["stop"], note["step"])
        for note in notes
        if isinstance(note, dict) and note["name"] and note["name"] not in schema.names
    }
    return {name: labels for name, labels in ranges.items() if len(labels) == rows}


@contextmanager
def _parquet(file: File) -> Iterator[pq.ParquetFile]:
    with tempfile.NamedTemporaryFile(prefix="orca-") as copy:
        if not file.location.is_local:  # the stores do not seek
            with opened(file) as stream:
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

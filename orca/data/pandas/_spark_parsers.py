"""Reads with Spark's own parsers, for the options and the types that only they know.

pyspark is imported inside the functions, so that importing a reader does not load it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from learn.errors import ArgumentError, DataError
from orca.common import OrcaContext
from orca.data import storage
from orca.data.pandas import _job
from orca.data.pandas._columns import ColumnOptions, finish, format_names
from orca.data.pandas._request import ReadRequest
from orca.data.shard import SparkXShards

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, DataFrameReader

_GLOB_CHARACTER = re.compile(r"[\\*?\[\]{}]")


def read_csv(request: ReadRequest) -> SparkXShards:
    file_format = request.format
    with _text_rows(request) as rows, _explain_errors(request):
        df = _reader({"mode": "FAILFAST"} | request.spark_options).option("escape", '"').csv(rows)
        if len(df.columns) != len(file_format.names):
            raise DataError(
                f"The schema has {len(df.columns)} columns, and {file_format.first_file} has "
                f"{len(file_format.names)}. Give a schema with a field for each of the file's "
                "columns."
            )
        if file_format.has_given_names or "schema" not in request.spark_options:
            df = df.toDF(*map(str, file_format.names))
        return _to_shards(df, request.options)


def read_json(request: ReadRequest) -> SparkXShards:
    with _text_rows(request) as rows, _explain_errors(request):
        df = _reader({"mode": "FAILFAST"} | request.spark_options).json(rows)
        if request.names:
            df = df.toDF(*map(str, request.final_names(df.columns).values()))
        return _to_shards(df, request.options)


def read_parquet(request: ReadRequest) -> SparkXShards:
    from pyspark.sql import functions as F

    options: dict[str, Any] = {"mergeSchema": True}
    if (first := request.files[0]).folder_columns:
        root = first.location.parent
        for _ in first.folder_columns:
            root = root.parent
        options["basePath"] = storage.for_spark(root)
    options |= request.spark_options
    with _explain_errors(request):
        addresses = (storage.for_spark(file.location) for file in request.files)
        paths = [_GLOB_CHARACTER.sub(r"\\\g<0>", address) for address in addresses]
        df = _reader(options).parquet(*paths)
        if options.pop("schema", None) is not None:  # Spark fills a misspelt column with nulls.
            stored = _reader(options).parquet(*paths).columns
            if unknown := set(map(str.lower, df.columns)) - set(map(str.lower, stored)):
                raise ArgumentError(
                    f"schema has {format_names(unknown)}, which the files lack. Their columns are "
                    f"{format_names(stored)}. Correct the names in the schema."
                )
        # Spark reads the largest splits first, so the rows are sorted back into the files' order.
        order = {
            "_orca_file": F.url_decode(F.regexp_replace("_metadata.file_path", r"\+", "%2B")),
            "_orca_split": F.col("_metadata.file_block_start"),
            "_orca_row": F.monotonically_increasing_id(),
        }
        return _to_shards(df.withColumns(order).orderBy(*order).drop(*order), request.options)


@contextmanager
def _text_rows(request: ReadRequest) -> Iterator[Any]:
    """Gives an RDD with the text of each row, already decoded, checked and in order."""
    if any(file.folder_columns for file in request.files):
        raise ArgumentError(
            f"With Spark's options {format_names(request.spark_options)}, key=value folders give "
            "no columns. Leave those options out, or pass recursiveFileLookup=True to read the "
            "files without those columns."
        )
    unparsed_rows, limit = request.format.unparsed_rows, _job.chunk_limit(request.files)
    batches = _job.map_files(
        request.files, lambda file: limit.batches((row, len(row)) for row in unparsed_rows(file))
    )
    chunks, lengths = _job.cache_and_summarize(batches, len)
    try:
        rdd, counts = chunks.rdd, list(map(len, lengths))
        yield (_job.one_per_partition(rdd, counts) if max(counts) > 1 else rdd).flatMap(iter)
    finally:
        chunks.uncache()


def _reader(options: dict[str, Any]) -> DataFrameReader:
    reader = OrcaContext.get_spark_session().read
    for name, value in options.items():
        reader = reader.schema(value) if name == "schema" else reader.option(name, value)
    return reader


def _to_shards(df: DataFrame, options: ColumnOptions) -> SparkXShards:
    from orca.data._convert import spark_columns
    from orca.data._shards.spark_dataframe import from_spark_df

    selected, index = options.select(df.columns), options.index(df.columns)
    dtypes = {name: dtype for name, dtype in options.dtypes(df.columns).items() if name in selected}
    df = spark_columns.select_with_safe_names(df, selected).toDF(*selected)
    shards = SparkXShards(from_spark_df(df)).compute()
    if dtypes or index or options.squeeze:
        shards = shards.transform_shard(finish, dtypes, index, options.squeeze).compute()
    return shards


@contextmanager
def _explain_errors(request: ReadRequest) -> Iterator[None]:
    """Replaces an error of Spark's parser, with its Java stack trace, by a short DataError."""
    from py4j.protocol import Py4JJavaError
    from pyspark.errors import PySparkException

    try:
        yield
    except (ArgumentError, DataError):
        raise
    except (Py4JJavaError, PySparkException, RuntimeError) as error:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        causes = [line.removeprefix("Caused by: ") for line in lines if "Caused by: " in line]
        cause = causes[-1] if causes else " ".join(lines[:2])
        raise DataError(
            f"Spark's parser, with {format_names(request.spark_options)}, cannot read "
            f"{request.files[0]} or a file after it: {cause[:300].rstrip('. ')}. Check those "
            "options against the files."
        ) from None

"""Has Spark's own parsers convert the values, for the options and types that only they know."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pandas as pd
from py4j.protocol import Py4JJavaError
from pyspark import RDD
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, DataFrameReader
from pyspark.sql import functions as F

from learn.errors import ArgumentError, DataError
from orca.common import OrcaContext
from orca.data import storage
from orca.data._convert import spark_columns
from orca.data._shards.spark_dataframe import from_spark_df
from orca.data.pandas._csv import Csv
from orca.data.pandas._dtypes import cast
from orca.data.pandas._reading import Reading
from orca.data.pandas._shaping import Shaping, listed
from orca.data.shard import SparkXShards

_GLOB = re.compile(r"[\\*?\[\]{}]")
_ORDER = ("_orca_file", "_orca_start", "_orca_row")


def text(reading: Reading, pieces: RDD) -> SparkXShards:
    """From rows that are already decoded, checked and in order."""
    form, options = reading.format, reading.spark_options
    if any(file.keys for file in reading.files):
        raise ArgumentError(
            f"With Spark's options {listed(k for k, v in options.items() if v)}, key=value folders "
            "give no columns. Leave those out, or pass recursiveFileLookup=True to do without."
        )
    rows = pieces.flatMap(lambda piece: piece.content)
    with _explained(reading):
        reader = _reader({"mode": "FAILFAST"} | {k: v for k, v in options.items() if v is not None})
        if not isinstance(form, Csv):
            df = reader.json(rows)  # type: ignore[arg-type]
            if renamed := reading.renamed(df.columns):
                df = df.toDF(*map(str, renamed.values()))
            return _shaped(df, reading.shaping)
        df = reader.options(escape='"').csv(rows)  # type: ignore[arg-type]
        if len(df.columns) != len(form.names):
            raise DataError(
                f"Spark has {len(df.columns)} columns for the {len(form.names)} of {form.first}. "
                "Give a schema with a field for each."
            )
        if form.is_renamed or "schema" not in options:
            df = df.toDF(*map(str, form.names))
        return _shaped(df, reading.shaping)


def parquet(reading: Reading) -> SparkXShards:
    files, options = reading.files, dict(reading.spark_options)
    if files[0].keys:
        root = files[0].location.parent
        for _ in files[0].keys:
            root = root.parent
        options.setdefault("basePath", storage.for_spark(root))
    with _explained(reading):
        reader = _reader(options | {"mergeSchema": True})
        paths = [_GLOB.sub(r"\\\g<0>", storage.for_spark(file.location)) for file in files]
        df = reader.parquet(*paths)
        if "schema" in options:  # Spark would fill a misspelt column with nulls
            stored = _reader({"basePath": options.get("basePath"), "mergeSchema": True})
            names = stored.parquet(*paths).columns
            if odd := {name.lower() for name in df.columns} - {name.lower() for name in names}:
                raise ArgumentError(f"schema has {listed(odd)}, and the files {listed(names)}.")
        # Spark reads the largest splits first.
        path = F.regexp_replace("_metadata.file_path", r"\+", "%2B")
        places = F.url_decode(path), F.col("_metadata.file_block_start"), F.col("_orca_row")
        df = df.withColumn("_orca_row", F.monotonically_increasing_id())
        df = df.withColumns(dict(zip(_ORDER, places, strict=True)))
        return _shaped(df.orderBy(*_ORDER).drop(*_ORDER), reading.shaping)


def _reader(options: dict[str, Any]) -> DataFrameReader:
    reader = OrcaContext.get_spark_session().read
    for name, value in options.items():
        if value is not None:
            reader = reader.schema(value) if name == "schema" else reader.option(name, value)
    return reader


def _shaped(df: DataFrame, shaping: Shaping) -> SparkXShards:
    kept, index = shaping.kept(df.columns), shaping.index(df.columns)
    dtypes = {name: kind for name, kind in shaping.dtypes(df.columns).items() if name in kept}
    shards = SparkXShards(
        from_spark_df(spark_columns.select_with_safe_names(df, kept).toDF(*kept))
    ).compute()
    if not (dtypes or index or shaping.squeeze):
        return shards
    return shards.transform_shard(partial(_arranged, shaping, dtypes, index)).compute()


def _arranged(
    shaping: Shaping, dtypes: dict[Any, Any], index: list[Any], frame: pd.DataFrame
) -> Any:
    return shaping.arranged(cast(frame.copy(), dtypes), index)


@contextmanager
def _explained(reading: Reading) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, DataError):
        raise
    except (Py4JJavaError, PySparkException, RuntimeError) as error:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        causes = [line.removeprefix("Caused by: ") for line in lines if "Caused by: " in line]
        cause = causes[-1] if causes else " ".join(lines[:2])
        given = [name for name, value in reading.spark_options.items() if value is not None]
        raise DataError(
            f"Spark's parser, with {listed(given)}, cannot read {reading.files[0]} or a file after "
            f"it: {cause[:300].rstrip('. ')}. Check those options against the files."
        ) from None

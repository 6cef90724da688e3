"""Adds columns that a function of Arrow tables computes, on every supported version of Spark.

The function runs as a scalar UDF, to which Spark sends only the columns that it reads. If a build
of Spark fails a trial of that UDF, it runs in `mapInArrow`, which gives the same result but sends
every column through Python.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame, Row, SparkSession, functions
from pyspark.sql import types as sql

from orca._predict import spark_types
from orca.data._blocks import packing
from orca.data._convert import spark_columns
from ray_context.errors import ContextError
from ray_context.spark import connect_calls
from ray_context.spark.connect import is_connect
from ray_context.spark.session import retry_after_dead_workers
from ray_context.tracebacks import short_tracebacks

# Takes one partition as tables that are not empty, and yields an array of structs for each table.
TableFunction = Callable[[Iterator[pa.Table]], Iterator[pa.StructArray]]

_MOST_ARGUMENTS = 16  # Spark handles a few arguments faster than one struct, and many slower.
_LOG = logging.getLogger("orca")
_PASSED_TRIAL: WeakKeyDictionary[object, bool] = WeakKeyDictionary()


def with_columns(
    df: DataFrame, inputs: list[str], function: TableFunction, schema: sql.StructType
) -> DataFrame:
    """Adds the fields of `schema` as columns, which `function` computes from the `inputs`.

    The function's structs must have the type `spark_types.udf_type(schema)`.
    """
    if (key := executors_key(df.sparkSession)) not in _PASSED_TRIAL:
        _PASSED_TRIAL[key] = _udf_is_exact(df.sparkSession)
    add_columns = _by_udf if _PASSED_TRIAL[key] else _by_map_in_arrow
    sent = spark_columns.fields(df, inputs) if _PASSED_TRIAL[key] else df.schema.fields
    spark_columns.arrow_types(sent)  # This raises for a column that Spark cannot send.
    has_safe_names = spark_columns.are_safe_names(df.columns)
    source = df if has_safe_names else spark_columns.with_positional_names(df)
    positions = dict(zip(inputs, spark_columns.positions(df, inputs), strict=True))
    dtype = spark_types.udf_type(schema)
    # If nothing needs converting or renaming, this skips two steps that are slow for a wide table.
    if has_safe_names and [f.dataType for f in dtype] == [f.dataType for f in schema]:
        return add_columns(source, positions, function, dtype, schema.names)
    names = [f"__orca_result_{number}" for number in range(len(schema))]
    new_columns = (
        spark_types.from_udf(functions.col(name), field.dataType).alias(field.name)
        for name, field in zip(names, schema, strict=True)
    )
    result = add_columns(source, positions, function, dtype, names)
    result = result.select("*", *new_columns).drop(*names)
    return result if has_safe_names else result.toDF(*df.columns, *schema.names)


def executors_key(session: SparkSession) -> object:
    """Returns what identifies the executors. `foreachBatch` makes a session for every batch."""
    return session if is_connect(session) else session.sparkContext


def collect(df: DataFrame) -> list[Row]:
    """Runs a small job, and deals with a lost Connect session or with dead Python workers."""
    if is_connect(df):
        return connect_calls.run(df.sparkSession, df.collect)
    return retry_after_dead_workers(df.sparkSession.sparkContext, df.collect)


def _udf_is_exact(session: SparkSession) -> bool:
    """Returns whether NaN, nulls and a large integer pass through the UDF unchanged."""
    df = session.range(2, numPartitions=1).selectExpr(
        "array(double('nan'), null) _0", f"if(id = 0, {2**53 + 1}L, null) _1"
    )
    try:
        dtype = spark_types.udf_type(df.schema)
        rows = collect(_by_udf(df, {"_0": 0, "_1": 1}, _echo, dtype, ["_2", "_3"]))
        if all(repr(row[:2]) == repr(row[2:]) for row in rows):
            return True
        cause = "It changed some values."
    except ContextError:
        raise
    except Exception as error:
        cause = str(error)
    _LOG.warning(
        "This build of Spark cannot run predict as a scalar UDF, so all columns will pass through "
        "Python. The results are the same. To save time, select only the columns you need first."
    )
    _LOG.debug("The trial of the UDF failed: %s", cause)
    return False


def _echo(tables: Iterator[pa.Table]) -> Iterator[pa.StructArray]:
    for table in tables:
        yield pa.StructArray.from_arrays([c.chunk(0) for c in table.columns], table.column_names)


def _by_udf(
    df: DataFrame,
    inputs: dict[str, int],
    function: TableFunction,
    dtype: sql.StructType,
    names: list[str],
) -> DataFrame:
    """Adds the fields of the function's structs as `names`. `inputs` has each input's position."""
    all_fields = df.schema.fields
    fields = [all_fields[position] for position in inputs.values()]
    columns = [spark_columns.quote(field.name) for field in fields]
    expressions, unpack = packing.pack(columns, [field.dataType for field in fields])

    if is_one_struct := len(expressions) > _MOST_ARGUMENTS:
        members = (f"'_{number}', {expression}" for number, expression in enumerate(expressions))
        arguments = [f"named_struct({', '.join(members)})"]
    else:
        # One argument must not be a plain column. Spark 4.2 and later would otherwise hold on to
        # the batches of an Arrow source, which may overwrite them before the results are added.
        arguments = [*expressions, "false"]

    # Spark infers the kind of a UDF from its type hints. It passes no tuple for a single argument.
    def predict(batches: Iterator[tuple[pa.Array, ...]]) -> Iterator[pa.Array]:
        values = (pa.StructArray.flatten(b) if is_one_struct else b[:-1] for b in batches)
        return function(pa.table(unpack(each), list(inputs)) for each in values if len(each[0]))

    def predict_as_pandas(batches: Iterator[tuple[pd.Series, ...]]) -> Iterator[pd.DataFrame]:
        return _bypass_pandas(predict, batches)

    # With Spark Connect, the client and the server may have different versions.
    version = tuple(map(int, df.sparkSession.version.split(".")[:2]))
    if version >= (4, 1) and hasattr(functions, "arrow_udf"):
        udf = functions.arrow_udf(predict, dtype)
    else:
        udf = functions.pandas_udf(predict_as_pandas, dtype)  # type: ignore[call-overload]
    struct = udf(*map(functions.expr, arguments))
    # Spark would copy a plain UDF into a filter on its result, and so run it twice. Marked as
    # nondeterministic, it would stop all filters. `inline` stops only those on its own columns.
    return df.select("*", functions.inline_outer(functions.array(struct)).alias(*names))


@short_tracebacks
def _bypass_pandas(
    function: Callable[[Iterator[Any]], Iterator[pa.StructArray]], batches: Iterator[Any]
) -> Iterator[pd.DataFrame]:
    """Runs inside a `pandas_udf`, and turns off Spark's conversions to and from pandas meanwhile.

    Those conversions confuse NaN with null, round the integers of a column that has nulls, shift
    timestamps, and loop in Python over the elements of arrays. A Python worker runs one UDF of this
    kind at a time, so no other UDF sees the change.
    """
    from pyspark.sql.pandas.serializers import ArrowStreamPandasUDFSerializer

    result: pa.StructArray
    frame = pd.DataFrame()
    with mock.patch.multiple(
        ArrowStreamPandasUDFSerializer,
        arrow_to_pandas=lambda _, column, *args, **kwargs: column.chunk(0),
        _create_batch=lambda *args, **kwargs: pa.record_batch([result], ["_0"]),
    ):
        for result in function(batches):
            # Spark checks this frame's length and names, and then `_create_batch` sends `result`.
            # The cells cannot be converted, so they can never be taken for predictions.
            if len(frame) != len(result):
                cells = np.full((len(result), result.type.num_fields), ..., object)
                frame = pd.DataFrame(cells, columns=[field.name for field in result.type])
            yield frame


def _by_map_in_arrow(
    df: DataFrame,
    inputs: dict[str, int],
    function: TableFunction,
    dtype: sql.StructType,
    names: list[str],
) -> DataFrame:
    """Does what `_by_udf` does, by copying each whole row and appending its result."""
    new_fields = map(sql.StructField, names, (field.dataType for field in dtype.fields))
    schema = sql.StructType([*df.schema.fields, *new_fields])
    return df.mapInArrow(partial(_append_results, inputs, function, schema.names), schema)


@short_tracebacks
def _append_results(
    inputs: dict[str, int],
    function: TableFunction,
    names: list[str],
    batches: Iterable[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    pending: deque[pa.RecordBatch] = deque()

    def tables() -> Iterator[pa.Table]:
        for batch in filter(len, batches):
            pending.append(batch)
            yield pa.table({name: batch.column(position) for name, position in inputs.items()})

    for result in function(tables()):
        yield pa.record_batch([*pending.popleft().columns, *result.flatten()], names)

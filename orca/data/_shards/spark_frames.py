"""A Spark DataFrame as pandas shards, made in the executors through Arrow."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql.types import IntegralType, UserDefinedType

from learn.errors import ArgumentError
from orca.common import OrcaContext
from orca.data._convert import spark_columns
from orca.data._shards import forms, zones
from orca.data._shards.stage import Stage, collect
from orca.data.shard import SparkXShards
from ray_context.errors import ContextError


class _Plan(NamedTuple):
    names: list[str]
    dtypes: dict[int, Any]  # by place, for the integer columns that have a null somewhere
    readers: Mapping[int, Callable[[Any], Any]]  # by place, for ML vectors and their like


def from_spark_df(df: DataFrame) -> SparkXShards:
    """One shard for each partition that has rows, or for each `OrcaContext._shard_size` rows.

    Values are those of `toPandas`, except that integers with nulls are `Int64` where a float
    would round one. A DataFrame with no rows gives one empty shard, which keeps the columns.
    """
    if type(df).__module__.startswith("pyspark.sql.connect"):
        raise ContextError("XShards are RDDs, which Spark Connect lacks. Use a classic session.")
    if not isinstance(df, DataFrame) or not df.columns:
        raise ArgumentError(f"Give a Spark DataFrame that has columns, not {df!r}.")
    fields = df.schema.fields
    no_rows = pa.table(
        {str(n): pa.array([], t) for n, t in enumerate(spark_columns.arrow_types(fields))}
    )
    # Arrow reaches an RDD only inside a column. mapInPandas would round integers with nulls.
    packed = spark_columns.with_positional_names(df).mapInArrow(_pack, "batch binary").rdd
    if not packed.getNumPartitions():
        packed = packed.context.parallelize([], 1)
    tables = Stage(packed.mapPartitions(partial(_unpack, OrcaContext._shard_size)))

    integers = [
        n for n, f in enumerate(fields) if isinstance(f.dataType, IntegralType) and f.nullable
    ]
    dtypes, may_be_empty = {}, True
    if integers or OrcaContext._eager_mode:
        found = collect(tables.cache().rdd.map(partial(_integer_facts, integers)))
        may_be_empty = not found
        for place in integers:
            if any(facts[place][0] for facts in found):
                dtypes[place] = "Int64" if any(facts[place][1] for facts in found) else "float64"
    readers = {
        place: partial(_user_defined, field.dataType)
        for place, field in enumerate(fields)
        if isinstance(field.dataType, UserDefinedType)
    }
    plan = _Plan(df.columns, dtypes, readers)

    def frames(partition: int, own: Iterable[pa.Table]) -> Iterator[pd.DataFrame]:
        table = None
        for table in own:
            yield _frame(table, plan)
        if table is None and may_be_empty and partition == 0:
            yield _frame(no_rows, plan)

    return SparkXShards._of(tables.then(tables.rdd.mapPartitionsWithIndex(frames)))


def _pack(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        yield pa.record_batch({"batch": pa.array([sink.getvalue().to_pybytes()], pa.binary())})


def _unpack(size: int | None, rows: Iterable[Any]) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    for row in rows:
        held.append(pa.ipc.open_stream(bytes(row[0])).read_all())
        while size and sum(map(len, held)) >= size:
            table = pa.concat_tables(held)
            yield table.take(np.arange(size))  # a slice would be pickled with all its parent
            held = [table.slice(size)]
    if sum(map(len, held)):
        yield pa.concat_tables(held)


def _integer_facts(places: list[int], table: pa.Table) -> dict[int, tuple[bool, bool]]:
    """Whether each has a null, and whether a value that a float would round."""
    facts = {}
    for place in places:
        ends = pc.min_max(table.column(place)).as_py().values()
        is_wide = any(abs(end or 0) > forms.EXACT_IN_FLOAT for end in ends)
        facts[place] = table.column(place).null_count > 0, is_wide
    return facts


def _frame(table: pa.Table, plan: _Plan) -> pd.DataFrame:
    columns = {place: _series(values, place, plan) for place, values in enumerate(table.columns)}
    return pd.DataFrame(columns).set_axis(plan.names, axis=1)


def _series(values: pa.ChunkedArray, place: int, plan: _Plan) -> pd.Series:
    if place in plan.readers:
        return pd.Series(list(map(plan.readers[place], values.to_pylist())), dtype=object)
    if plan.dtypes.get(place) == "Int64":
        return values.to_pandas(types_mapper=lambda _: pd.Int64Dtype())
    if place in plan.dtypes:
        return values.to_pandas().astype(plan.dtypes[place])
    if pa.types.is_timestamp(values.type) and values.type.tz:
        zoned = values.cast(pa.timestamp(values.type.unit, zones.for_arrow(values.type.tz)))
        return zoned.to_pandas().dt.tz_localize(None)  # the session's wall clock, as in toPandas
    series = values.to_pandas(integer_object_nulls=True, maps_as_pydicts="lossy")
    if pa.types.is_list(values.type):  # Arrow's own memory is read-only
        return pd.Series([None if cell is None else cell.copy() for cell in series], dtype=object)
    return series


def _user_defined(kind: UserDefinedType, cell: Any) -> Any:
    if cell is None:
        return None
    return kind.deserialize(tuple(cell.values()) if isinstance(cell, dict) else cell)

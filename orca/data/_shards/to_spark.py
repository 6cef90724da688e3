"""pandas shards as a Spark DataFrame, made in the executors through Arrow."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import StructField, StructType

from learn.data.arrow_types import is_list
from learn.errors import DataError
from orca.data._shards import zones
from orca.data._shards.frames import Frames

_BATCH_ROWS = 10_000
_WIDER = {
    pa.null(): pa.string(),  # few formats can store Spark's void
    pa.large_string(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.float16(): pa.float32(),
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
}


def to_spark_df(frames: Frames, session: SparkSession) -> DataFrame:
    names = list(map(str, frames.dtypes))
    if not names or len(set(names)) < len(names):
        raise DataError(
            f"Spark needs columns whose names differ as text, and these are {list(frames.dtypes)}. "
            "Rename them with transform_shard."
        )
    # The dtype `object` says nothing, so the executors look at the values.
    found = frames.gather(_types) or [_types(frames.empty)]
    kinds = [_agreed(name, own) for name, own in zip(names, zip(*found, strict=True), strict=True)]
    fields = []
    for place, (name, kind) in enumerate(zip(names, kinds, strict=True)):
        try:
            fields.append(StructField(f"_{place}", from_arrow_type(kind)))
        except TypeError:
            raise _unusable(name, f"Spark has no type for {kind}") from None

    zone = zones.for_arrow(str(session.conf.get("spark.sql.session.timeZone")))
    # Arrow reaches a DataFrame only inside a column. Spark's own route from pandas is the driver's.
    packed = frames.each(partial(_packed, kinds, zone)).flatMap(lambda rows: rows)
    frames.stage.leave_to_spark()
    rows = session.createDataFrame(packed, "batch binary")
    return rows.mapInArrow(_unpacked, StructType(fields)).toDF(*names)


def _types(frame: pd.DataFrame) -> list[pa.DataType]:
    return [_arrow(values).type for _, values in frame.items()]


def _agreed(name: str, kinds: Iterable[pa.DataType]) -> pa.DataType:
    schemas = [pa.schema({name: kind}) for kind in dict.fromkeys(kinds)]
    try:
        return _for_spark(pa.unify_schemas(schemas, promote_options="permissive").types[0])
    except pa.ArrowException as error:
        raise _unusable(name, error) from None


def _for_spark(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return _for_spark(kind.value_type)
    if is_list(kind):
        return pa.list_(_for_spark(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(member.name, _for_spark(member.type)) for member in kind])
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", "UTC")
    if pa.types.is_duration(kind):
        return pa.duration("us")
    return _WIDER.get(kind, kind)


def _packed(kinds: list[pa.DataType], zone: str, frame: pd.DataFrame) -> Iterator[tuple[bytes]]:
    for start in range(0, len(frame), _BATCH_ROWS):
        columns = frame.iloc[start : start + _BATCH_ROWS].items()
        arrays = [_as(values, kind, zone) for (_, values), kind in zip(columns, kinds, strict=True)]
        table = pa.table({f"_{place}": array for place, array in enumerate(arrays)})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table.combine_chunks())
        yield (sink.getvalue().to_pybytes(),)


def _unpacked(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for cell in batch.column(0):
            yield from pa.ipc.open_stream(cell.as_py())


def _as(values: pd.Series, kind: pa.DataType, zone: str) -> Any:
    array = _arrow(values)
    if pa.types.is_timestamp(array.type) and array.type.tz is None:
        array = pc.assume_timezone(array, zone, ambiguous="earliest", nonexistent="latest")
    if array.type != kind and pa.types.is_struct(kind):  # these rows may lack some of the keys
        return pa.array(array.to_pylist(), kind)
    return array.cast(kind, safe=False)


def _arrow(values: pd.Series) -> Any:
    try:
        if values.dtype != object:
            return pa.array(values, from_pandas=True)
        # Not from_pandas, which would also make a null of a NaN inside an array.
        return pa.array([_cell(cell) for cell in values])
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise _unusable(values.name, error) from None


def _cell(cell: Any) -> Any:
    if hasattr(cell, "toArray"):  # a Spark ML vector
        return cell.toArray()
    if isinstance(cell, np.ndarray):
        return cell if cell.ndim == 1 and cell.dtype != object else cell.tolist()
    return None if pd.isna(cell) is True else cell


def _unusable(name: Any, cause: object) -> DataError:
    return DataError(
        f"Column {name!r} cannot become a Spark column: {cause}. Give it one type of value with "
        "transform_shard, or drop it."
    )

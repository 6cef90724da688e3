"""Chooses the Spark type of each prediction column, and converts the outputs to it."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import types as sql

from learn.errors import DataError
from learn.prediction.outputs import Output, Ragged, flatten_rows
from orca._predict import output_columns


def spark_type_of(array: Output, as_array: bool) -> sql.DataType:
    """Returns a column's type. A list of numbers is an ML vector, unless `as_array` is set."""
    if isinstance(array, dict | list):
        fields = output_columns.fields_of(array).items()
        return sql.StructType([sql.StructField(n, spark_type_of(x, False)) for n, x in fields])
    is_text = array.dtype.kind in "OSU"
    if array.ndim == 2 and not (is_text or as_array or isinstance(array, Ragged)):
        return VectorUDT()
    dtype: sql.DataType = sql.StringType() if is_text else sql.DoubleType()
    for _ in array.shape[1:]:
        dtype = sql.ArrayType(dtype)
    return dtype


def to_arrow(array: Output, arrow_type: pa.DataType) -> pa.Array:
    """Converts a column to `arrow_type`, the Arrow form of what `spark_type_of` returned."""
    if isinstance(array, dict | list):
        fields = output_columns.fields_of(array)
        members = [to_arrow(fields[field.name], field.type) for field in arrow_type]
        return pa.StructArray.from_arrays(members, fields=list(arrow_type))
    rows = len(array)
    if pa.types.is_struct(arrow_type):  # VectorUDT is stored as (type, size, indices, values).
        members = [pa.repeat(pa.scalar(1, pa.int8()), rows)]  # Type 1 is a dense vector.
        members += [pa.nulls(rows, arrow_type.field(name).type) for name in ("size", "indices")]
        members += [to_arrow(array, arrow_type.field("values").type)]
        return pa.StructArray.from_arrays(members, fields=list(arrow_type))
    if pa.types.is_list(arrow_type):
        lengths, inner = flatten_rows(array)
        offsets = pa.array(np.cumsum(np.r_[0, lengths]), pa.int32())
        return pa.ListArray.from_arrays(offsets, to_arrow(inner, arrow_type.value_type), arrow_type)
    assert isinstance(array, np.ndarray)
    if array.dtype.kind in "OSU":
        return pa.array(array).cast(arrow_type)
    doubles = array.astype(np.float64)
    if array.dtype.kind in "iu" and (np.abs(doubles) >= 2**53).any():
        raise DataError(
            "The model returned integers of 2^53 or more, which Spark's prediction column would "
            "round, because it holds doubles. If they are ids, remove them from the model's "
            "output. predict keeps every input column anyway."
        )
    return pa.array(doubles)

"""Chooses the Spark type of each prediction column, and converts the outputs to it."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, functions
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


def udf_type(dtype: sql.DataType) -> Any:
    """Returns the type in which a UDF hands Spark a column of type `dtype`.

    Vectors become arrays, because a UDF of Spark 3.5 cannot return them through Arrow. Fields are
    named by position, because Spark cannot tell apart names that differ only in case.
    """
    if isinstance(dtype, sql.StructType):
        types = (udf_type(field.dataType) for field in dtype.fields)
        return sql.StructType([sql.StructField(f"_{n}", kind) for n, kind in enumerate(types)])
    return sql.ArrayType(sql.DoubleType()) if isinstance(dtype, VectorUDT) else dtype


def from_udf(column: Column, dtype: sql.DataType) -> Column:
    """Converts a column of the type `udf_type(dtype)` to `dtype`."""
    if isinstance(dtype, sql.StructType):
        members = (
            from_udf(column[f"_{number}"], field.dataType).alias(field.name)
            for number, field in enumerate(dtype.fields)
        )
        # `when` makes the struct nullable, as every new column is.
        return functions.when(column.isNotNull(), functions.struct(*members))
    return array_to_vector(column) if isinstance(dtype, VectorUDT) else column


def to_arrow(array: Output, arrow_type: pa.DataType) -> pa.Array:
    """Converts a column to `arrow_type`, which is the Arrow form of its `udf_type`."""
    if isinstance(array, dict | list):
        pairs = zip(output_columns.fields_of(array).values(), arrow_type, strict=True)
        members = [to_arrow(member, field.type) for member, field in pairs]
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

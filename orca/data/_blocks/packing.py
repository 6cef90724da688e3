"""Packs a DataFrame's numeric columns into arrays for their way from the JVM to Python.

Spark generates code for each column that it hands on, and the JVM takes seconds to compile that
code for dozens of columns. An array goes through one small loop instead. Python then takes the
arrays apart again, so nothing else ever sees them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as sql

# Takes the values of `pack`'s expressions for one or more rows, and returns the original columns.
Unpack = Callable[[Sequence[pa.Array]], list[pa.Array]]

_NUMBERS = sql.ByteType, sql.ShortType, sql.IntegerType, sql.LongType, sql.FloatType, sql.DoubleType
_FEWEST_COLUMNS = 16  # Packing fewer columns of one type gains nothing.
# Above this default of spark.sql.codegen.maxFields, Spark splits its code into small methods.
# Packing would then gain little, and could merge those into one that the JVM never compiles.
_MOST_COLUMNS = 100


def pack_all(df: DataFrame) -> tuple[DataFrame, Unpack]:
    """Packs all the columns of a DataFrame, whose names must be identifiers."""
    fields = df.schema.fields
    expressions, unpack = pack([f"`{f.name}`" for f in fields], [f.dataType for f in fields])
    if len(expressions) == len(fields):
        return df, unpack
    return df.selectExpr(*(f"{text} AS _{n}" for n, text in enumerate(expressions))), unpack


def pack(columns: Sequence[str], types: Sequence[sql.DataType]) -> tuple[list[str], Unpack]:
    """Returns SQL expressions that hold all of these columns, and the function that unpacks them.

    The columns are given as SQL. The function is pickled by value, so that executors need only
    NumPy and pyarrow. It must therefore refer to nothing else in this module.
    """
    by_type = defaultdict(list)
    for position, kind in enumerate(types):
        if isinstance(kind, _NUMBERS) and len(columns) <= _MOST_COLUMNS:
            by_type[type(kind)].append(position)
    groups = [positions for positions in by_type.values() if len(positions) >= _FEWEST_COLUMNS]
    others = sorted(set(range(len(columns))).difference(*groups))
    expressions = [columns[position] for position in others]
    expressions += [f"array({', '.join(columns[p] for p in group)})" for group in groups]

    def unpack(arrays: Sequence[pa.Array]) -> list[pa.Array]:
        found = dict(zip(others, arrays, strict=False))
        for group, array in zip(groups, arrays[len(others) :], strict=True):
            values, rows = transposed(array.flatten(), len(group)), len(array)
            found |= {position: values.slice(n * rows, rows) for n, position in enumerate(group)}
        return [found[position] for position in range(len(found))]

    def transposed(values: pa.Array, width: int) -> pa.Array:
        """Reorders values from row after row to column after column."""
        # This works on the buffers, because pyarrow's own conversions would import pandas.
        (bitmap, data), used = values.buffers(), slice(values.offset, values.offset + len(values))
        numbers = np.frombuffer(data, f"u{values.type.bit_width // 8}", used.stop)[used]
        buffers = [None, pa.py_buffer(numbers.reshape(-1, width).T.copy())]
        if values.null_count:
            is_valid = np.unpackbits(np.frombuffer(bitmap, np.uint8), bitorder="little")[used]
            is_valid = is_valid.reshape(-1, width).T.ravel()
            buffers[0] = pa.py_buffer(np.packbits(is_valid, bitorder="little"))
        return pa.Array.from_buffers(values.type, len(values), buffers)

    return expressions, unpack

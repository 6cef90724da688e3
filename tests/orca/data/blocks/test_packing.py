"""Tests which columns are packed, and their unpacking. tests/cluster does so on Spark."""

import pyarrow as pa
import pytest
from pyspark.sql import types as sql

from orca.data._blocks import packing


@pytest.mark.parametrize(
    ("count", "sizes"),
    [(15, [1] * 15), (16, [16]), (100, [100]), (101, [1] * 101)],
)
def test_from_16_to_100_columns_are_packed(count, sizes):
    expressions, _ = packing.pack(["x"] * count, [sql.FloatType()] * count)
    assert [expression.count("x") for expression in expressions] == sizes


@pytest.mark.parametrize("has_nulls", [False, True])
def test_a_slice_of_a_batch_is_unpacked(has_nulls):
    rows = [[100 * row + column for column in range(17)] for row in range(5)]
    if has_nulls:
        rows[0][0] = rows[1][16] = rows[3][2] = None
    texts = pa.array(list("abcde"))
    types = [sql.ShortType(), sql.StringType(), *[sql.ShortType()] * 16]
    _, unpack = packing.pack(["x"] * 18, types)
    first, text, *others = unpack([texts[1:4], pa.array(rows, pa.list_(pa.int16()))[1:4]])
    assert text == texts[1:4]
    assert [first, *others] == [pa.array(c, pa.int16()) for c in zip(*rows[1:4], strict=True)]

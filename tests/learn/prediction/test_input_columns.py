"""Columns from pandas or JSON get the types of the fit, or are refused by name."""

from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest

from learn.data.columns import ColumnGroup, Selection
from learn.data.table_stats import TableStats
from learn.errors import DataError
from learn.prediction import examples
from learn.prediction.input_columns import conform
from learn.prediction.schema import InputSchema


def schema_of(values):
    table = pa.table({"x": values})
    selection = Selection(features=(ColumnGroup(("x",)),))
    saved = InputSchema.of(selection, table.schema, TableStats.of(table)).to_json()
    return InputSchema.from_json(saved)


@pytest.mark.parametrize(
    ("fitted", "given", "expected"),
    [
        ([1], [3.0, float("nan")], [3, None]),
        ([1.5], [3], [3.0]),
        ([True], [0, 1], [False, True]),
        (["a"], [float("nan")], [None]),
        (["a"], pa.array(["b"]).dictionary_encode(), ["b"]),
        ([date(2020, 1, 1)], ["2021-02-03"], [date(2021, 2, 3)]),
        ([[1, 2]], [[3.0, 4.0]], [[3, 4]]),
        ([[1.5], [2.5, 3.5]], [[1, 2, 3]], [[1.0, 2.0, 3.0]]),
    ],
)
def test_equal_values_of_another_type_are_taken(fitted, given, expected):
    result = conform(pa.table({"x": given}), schema_of(fitted), ())
    assert repr(result["x"].to_pylist()) == repr(expected)


@pytest.mark.parametrize(
    ("fitted", "given", "message"),
    [
        ([1], [1.5], "type double"),
        ([1], [2.0**60], "may have been rounded"),
        ([1], ["1"], "type string"),
        (["a"], [1], "type int64"),
        ([True], [2], "type int64"),
        ([1.5], [[1.5]], "type list"),
        ([[1, 2]], [1], "type int64"),
        ([[1, 2]], [[1, 2, 3]], r"shape \(3\)"),
    ],
)
def test_other_values_are_refused(fitted, given, message):
    with pytest.raises(DataError, match=f"Column 'x' .*{message}"):
        conform(pa.table({"x": given}), schema_of(fitted), ())


def test_a_stacked_integer_column_may_have_fractions():
    assert conform(pa.table({"x": [1.5]}), schema_of([1]), ["x"])["x"].to_pylist() == [1.5]


@pytest.mark.parametrize(
    "values",
    [[1], [1.5], [True], ["a"], [b"a"], [Decimal("1.5")], [date(2020, 1, 1)], [[[1, 2]]], [[True]]],
)
def test_made_up_rows_have_the_schema(values):
    schema = schema_of(values)
    rows = examples.example_rows(schema, None, 3)
    assert (rows.schema, len(rows)) == (schema.columns, 3)
    assert schema_of(rows["x"]).shapes == schema.shapes

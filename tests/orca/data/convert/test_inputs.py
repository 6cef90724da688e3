"""Tests input that is on the driver, up to the batches that a worker would make from it."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.ml.linalg import Vectors

from learn.data.columns import InputSignature
from learn.data.decoded_rows import DecodedRows
from orca.data import to_blocks
from orca.data._convert.inputs import TableInput, as_input
from orca.data._convert.selection import ColumnArguments
from orca.errors import ArgumentError, DataError

FRAME = pd.DataFrame({"age": [1, 2], "Salary": [0.5, 1.5], "name": ["a", "b"], 7: [True, False]})


def last_row(data, **columns):
    """Returns the last row as a batch. It reads a slice, as all blocks but the first are slices."""
    rows = TableInput(data, ColumnArguments(**columns))
    table = rows.rows.table[-2:].take([1])
    return DecodedRows([table], len(table), rows.selection, InputSignature()).batch(np.array([0]))


def test_images_keep_their_values_in_every_block():
    images = np.arange(5 * 2 * 3 * 4, dtype=np.uint8).reshape(5, 2, 3, 4)[:, ::-1]
    kind = pa.list_(pa.list_(pa.list_(pa.uint8(), 4), 3), 2)
    arrow = pd.Series(images.tolist(), dtype=pd.ArrowDtype(kind))
    for data, columns in (
        (images, {}),
        (pd.DataFrame({"x": list(images)}), {"feature_cols": "x"}),
        (pd.DataFrame({"x": arrow}), {"feature_cols": "x"}),
    ):
        np.testing.assert_array_equal(last_row(data, **columns).features[0], images[-1:])


def test_every_form_of_arrays_is_accepted():
    x, y = np.arange(6.0).reshape(3, 2), np.array([0, 1, 2**53 + 1])
    for data in ((x, y), [x, y.tolist()], {"x": x, "y": y}, (pd.DataFrame(x), pd.Series(y))):
        batch = last_row(data)
        assert (batch.features[0].tolist(), batch.labels[0].tolist()) == ([[4, 5]], [2**53 + 1])
    batch = last_row(([x, y], {"first": y, "x0": x}, y * 0 + 2))
    assert [part.shape for part in batch.features] == [(1, 2), (1,)]
    assert (list(batch.labels[0]), batch.weight.tolist()) == (["first", "x0"], [2])
    assert last_row({"a": x, "b": y}, feature_cols=["b"]).features[0].tolist() == [2**53 + 1]


def test_every_kind_of_pandas_column_is_converted():
    data = pd.DataFrame(
        {
            "nullable": pd.array([0, 2**53 + 1], "Int64"),
            "category": pd.Categorical([5, 9]),
            "decimal": [Decimal(0), Decimal("0.25")],
            "vector": [Vectors.dense(1, 2), Vectors.sparse(2, {1: 3})],
            "nan": [0, np.nan],
            7: [False, True],
        }
    )
    found = last_row(data, feature_cols=data.columns).features
    np.testing.assert_equal(
        [a.tolist() for a in found], [[2**53 + 1], [9], [0.25], [[0, 3]], [np.nan], [True]]
    )


@pytest.mark.parametrize(
    ("data", "columns", "message"),
    [
        (FRAME, {"feature_cols": ["salary"]}, "Did you mean 'Salary'"),
        (FRAME, {"feature_cols": ["age"], "weight_col": "agee"}, "weight_col=.*Did you mean 'age'"),
        (FRAME, {}, r"Pass feature_cols=, from the columns \['age', 'Salary', 'name', '7'\]"),
        (FRAME, {"feature_cols": "age", "needs_labels": True}, "Pass label_cols="),
        (FRAME, {"feature_cols": {"age"}}, "takes a list, not"),
        (FRAME, {"feature_cols": [[]]}, "holds an empty list"),
        (FRAME, {"feature_cols": [[["age"]]]}, "takes column names"),
        (FRAME[["age", "age"]], {"feature_cols": "age"}, "2 columns called 'age'"),
        (FRAME, {"feature_cols": "age", "transform": "scale"}, "transform= takes a function"),
        (np.ones(3), {"needs_labels": True}, "y is missing"),
        ((np.ones(3),) * 2, {"feature_cols": ["a"]}, "is for data with columns"),
        ("data.csv", {}, "must be a Spark or pandas DataFrame"),
        (None, {}, "must be a Spark or pandas DataFrame"),
        (lambda a, b, c: None, {}, r"called with \(config, batch_size\)"),
        (lambda: None, {"weight_col": "w"}, "a data creator does not have"),
    ],
)
def test_wrong_arguments_are_refused(data, columns, message):
    with pytest.raises(ArgumentError, match=message):
        as_input(data, ColumnArguments(**columns))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.DataFrame({"x": ["a"]}), "'x' holds text.*transform="),
        (pd.DataFrame({"x": [pd.Timestamp(0)]}), "'x' has the type timestamp"),
        (pd.DataFrame({"x": [1, "a"]}), "'x' cannot be read as values of one type"),
        (pd.DataFrame({"x": [None]}), "'x' holds only nulls"),
        ({"x": np.ones(2), "y": np.ones(3)}, "same number of rows"),
    ],
)
def test_unusable_data_is_refused(data, message):
    with pytest.raises(DataError, match=message):
        as_input(data, ColumnArguments(feature_cols=list(data)))


@pytest.mark.parametrize(
    ("data", "columns", "message"),
    [
        (FRAME, ["salary"], "^columns= names 'salary'.*Did you mean 'Salary'"),
        (FRAME, [], "at least one column"),
        (np.ones(3), None, "to_blocks takes a Spark or pandas DataFrame"),
    ],
)
def test_to_blocks_checks_its_arguments_before_it_needs_a_cluster(data, columns, message):
    with pytest.raises(ArgumentError, match=message):
        to_blocks(data, columns)

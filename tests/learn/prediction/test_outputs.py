"""Predictions of different lengths, and nested ones, on their way to each kind of result."""

import numpy as np
import pandas as pd
import pytest
from pyspark.sql.pandas.types import to_arrow_type

from learn.errors import DataError
from learn.prediction import outputs
from orca._predict import output_columns, spark
from orca.data._convert import ray_datasets, shard_tasks


def listed(array):
    return [row.tolist() for row in outputs.rows_of(array)]


@pytest.mark.parametrize(
    ("shapes", "common", "restored"),
    [
        ([(), (5,)], (None,), [(1,), (5,)]),
        ([(3,), (5, 3)], (None, 3), [(1, 3), (5, 3)]),
        ([(3,), (3, 5)], (3, None), [(3, 1), (3, 5)]),
        ([(3,), (3, 3), (4, 3)], (None, 3), [(1, 3), (3, 3), (4, 3)]),
        ([(), (2, 2), (4, 4)], (None, None), [(1, 1), (2, 2), (4, 4)]),
    ],
)
def test_a_batch_of_one_token_gets_its_axis_back(shapes, common, restored):
    joined = outputs.concatenate([np.ones((1, *shape)) for shape in shapes])
    assert joined.row_shape == common
    assert [row.shape for row in joined.rows] == restored


def test_outputs_that_cannot_be_joined_are_refused():
    with pytest.raises(DataError, match="pad each to at least 2"):
        outputs.concatenate([np.ones((1, 2, 3)), np.ones((1, 4, 5)), np.ones((1, 6))])
    with pytest.raises(DataError, match="other outputs for some batches"):
        outputs.concatenate([{"a": np.ones(1)}, {"b": np.ones(1)}])


def nested():
    tokens = outputs.concatenate([np.ones((1, 3, 2)), np.zeros((1, 0, 2))])
    return [np.array([1.0, 2.0]), {"tokens": tokens, "pair": [np.arange(2), np.eye(2)]}]


CELLS = [
    {"tokens": [[1, 1]] * 3, "pair": {"_1": 0, "_2": [1, 0]}},
    {"tokens": [], "pair": {"_1": 1, "_2": [0, 1]}},
]


def test_a_nested_output_is_one_struct_column():
    names, frame = ["score", "rest"], pd.DataFrame({"id": [0, 1]})
    assert shard_tasks._beside(frame, nested(), names)["rest"].tolist() == CELLS
    assert output_columns.attach_predictions(frame, nested(), names)["rest"][0]["tokens"].shape == (
        3,
        2,
    )
    assert listed(output_columns.attach_predictions(np.ones(2), nested(), None)[1]["tokens"]) == [
        [[1, 1]] * 3,
        [],
    ]

    column = output_columns.as_columns(nested(), names)["rest"]
    assert ray_datasets._to_arrow(column).to_pylist() == CELLS
    kind = spark._spark_type(column, as_array=False)
    expected = "struct<tokens:array<array<double>>,pair:struct<_1:double,_2:vector>>"
    assert kind.simpleString() == expected
    cells = spark._to_arrow(column, to_arrow_type(kind)).to_pylist()
    assert [cell["tokens"] for cell in cells] == [cell["tokens"] for cell in CELLS]
    assert [cell["pair"]["_2"]["values"] for cell in cells] == [[1, 0], [0, 1]]


def test_rows_with_two_variable_axes_reach_spark():
    attention = outputs.concatenate([np.ones((1, 2, 2)), np.zeros((1, 1, 1))])
    kind = to_arrow_type(spark._spark_type(attention, as_array=False))
    assert spark._to_arrow(attention, kind).to_pylist() == listed(attention)

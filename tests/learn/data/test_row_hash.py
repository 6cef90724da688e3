import datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from learn.data.row_hash import unordered_hash
from tests.learn.data.test_table_stats import SCHEMA, rows


@given(st.lists(rows, min_size=1, max_size=8), st.integers(0, 8), st.randoms())
def test_the_hash_depends_on_neither_the_order_nor_the_cuts(listed, cut, random):
    shuffled = pa.Table.from_pylist(random.sample(listed, len(listed)), SCHEMA)
    pieced = unordered_hash(shuffled[:cut]) + unordered_hash(shuffled[cut:])
    assert pieced % 2**64 == unordered_hash(pa.Table.from_pylist(listed, SCHEMA))


def maps(*entries):
    return pa.array([list(row.items()) for row in entries], pa.map_(pa.string(), pa.int64()))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"x": [1, 2], "y": [0, 1]}, {"x": [1, 2], "y": [1, 0]}),
        ({"x": [1.0], "y": [2.0]}, {"x": [-1.0], "y": [-2.0]}),
        ({"x": [1, 4]}, {"x": [2, 3]}),
        ({"x": [0]}, {"x": [0, 0]}),
        ({"x": [1, None]}, {"x": [1, 0]}),
        ({"x": [True]}, {"x": [False]}),
        ({"x": ["ab", "c"]}, {"x": ["a", "bc"]}),
        ({"x": [[1, 2]]}, {"x": [[2, 1]]}),
        ({"x": [[1], [2, 3]]}, {"x": [[1, 2], [3]]}),
        ({"x": [[0], []]}, {"x": [[0, 0], []]}),
        ({"x": maps({"a": 1, "b": 2}, {})}, {"x": maps({"a": 2, "b": 1}, {})}),
        ({"x": [datetime.date(2020, 1, 1)]}, {"x": [datetime.date(2020, 1, 2)]}),
    ],
)
def test_other_rows_have_another_hash(first, second):
    assert unordered_hash(pa.table(first)) != unordered_hash(pa.table(second))


def test_the_hash_that_checkpoints_hold_does_not_change():
    table = pa.table({"x": np.float32([1, 2]), "y": [[1, 2], [3]], "text": ["a", None]})
    assert unordered_hash(table) == 6079308514006915859

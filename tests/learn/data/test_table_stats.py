import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from learn.data import column_checks
from learn.data.table_stats import TableStats
from learn.errors import DataError
from tests.learn.data.test_decoded_rows import VECTOR, vector

SCHEMA = pa.schema(
    {
        "n": pa.int64(),
        "real": pa.float64(),
        "text": pa.string(),
        "lists": pa.list_(pa.list_(pa.float32())),
        "vector": VECTOR,
    }
)
small = st.integers(0, 3).map(float)
rows = st.fixed_dictionaries(
    {
        "n": st.none() | st.integers(-5, 5),
        "real": small | st.just(float("nan")),
        "text": st.none() | st.text(max_size=3),
        "lists": st.lists(st.lists(small, max_size=2), max_size=2),
        "vector": st.builds(vector, st.lists(small, min_size=1, max_size=3), st.booleans()),
    }
)


@given(st.lists(rows, min_size=1, max_size=8), st.integers(0, 8))
def test_statistics_do_not_depend_on_where_the_table_is_cut(listed, cut):
    table = pa.Table.from_pylist(listed, SCHEMA)
    whole, merged = TableStats.of(table), TableStats.of(table[:cut]) + TableStats.of(table[cut:])
    assert merged == whole
    assert merged.fingerprint == whole.fingerprint
    assert whole.columns["n"].nulls == sum(row["n"] is None for row in listed)
    assert whole.columns["real"].nans == sum(row["real"] != row["real"] for row in listed)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([1.0, 2.0], [2.0, 1.0]),
        ([1, None], [None, 1]),
        (["ab", "c"], ["a", "bc"]),
        ([[1], [2, 3]], [[1, 2], [3]]),
        ([0], [0, 0]),
    ],
)
def test_the_fingerprint_tells_order_and_structure(first, second):
    fingerprints = {
        TableStats.of(pa.table({"x": values})).fingerprint for values in (first, second)
    }
    assert len(fingerprints) == 2


def test_row_width_is_that_of_the_values():
    stats = TableStats.of(pa.table({"a": pa.array([1, 2], pa.float32()), "b": [[1.0, 2.0]] * 2}))
    assert stats.row_bytes(["a"]) == 4
    assert stats.row_bytes(["a", "b"]) == 4 + 2 * 8 + 4


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (pa.array([[1, None]]), "1 null"),
        (pa.array([[[1.0]], [[1.0, 2.0]]]), "from 1 to 2"),
        (pa.array([[float("nan"), float("-inf")]]), "2 NaN or infinite"),
        (pa.array([vector([1.0], True), vector([1.0, 2.0], False)], VECTOR), "from 1 to 2"),
        (pa.array([vector([float("nan")], True)], VECTOR), "1 NaN"),
        (pa.array([None, vector([1.0], True)], VECTOR), "1 null"),
    ],
)
def test_faults_inside_arrays_and_vectors_are_found(values, message):
    column = TableStats.of(pa.table({"x": values})).columns["x"]
    with pytest.raises(DataError, match=f"'x' has .*{message}"):
        column_checks.check_values("x", column, allow_nan=False)


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.binary()])
def test_text_in_a_slice_has_the_statistics_of_a_copy(kind):
    words = ["first", "", "żółć", "last"]
    sliced, own = pa.array(words, kind)[1:3], pa.array(words[1:3], kind)
    assert TableStats.of(pa.table({"x": sliced})) == TableStats.of(pa.table({"x": own}))

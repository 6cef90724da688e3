import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

from learn.errors import ArgumentError, DataError
from tests.orca.data.pandas.helpers import read_parquet

pytestmark = pytest.mark.usefixtures("mode")

FRAME = pd.DataFrame(
    {
        "id": [1, 2, 3, 4, 5],
        "name": [None, None, "c", "d", "e"],
        "kind": pd.Categorical(list("xyxzz")),
        "when": pd.date_range("2024-01-01", periods=5, unit="ns", tz="UTC"),
        "flag": [True, False, None, True, True],
    }
)


def test_gives_what_pandas_reads(tmp_path):
    FRAME.to_parquet(path := tmp_path / "a b.parquet")
    assert_frame_equal(read_parquet(path), pd.read_parquet(path))
    assert_frame_equal(read_parquet(path, ["name", "id"]), FRAME[["name", "id"]])
    with pytest.raises(ArgumentError, match="columns has 'ID'"):
        read_parquet(path, ["ID"])


def test_a_named_index_is_a_column_and_another_is_dropped(tmp_path):
    FRAME.set_index("name").to_parquet(tmp_path / "named")
    FRAME.iloc[[3, 0, 1]].to_parquet(tmp_path / "unnamed")
    FRAME.set_index("id").to_parquet(tmp_path / "range")
    assert set(read_parquet(tmp_path / "named")) == set(FRAME)
    assert list(read_parquet(tmp_path / "unnamed")) == list(FRAME)
    assert list(read_parquet(tmp_path / "range")["id"]) == [1, 2, 3, 4, 5]


def test_large_integers_with_gaps_stay_exact(tmp_path):
    pq.write_table(pa.table({"a": [2**53 + 1, None, 1, 2, None]}), tmp_path / "a")
    assert read_parquet(tmp_path)["a"].tolist() == [2**53 + 1, pd.NA, 1, 2, pd.NA]


def test_files_with_other_columns_need_merge_schema(tmp_path):
    FRAME[["id", "flag"]].to_parquet(tmp_path / "a")
    FRAME[["id"]].to_parquet(tmp_path / "b")
    for columns in (None, ["flag"]):
        with pytest.raises(DataError, match="mergeSchema=True"):
            read_parquet(tmp_path, columns)
    assert list(read_parquet(tmp_path, ["id"])["id"]) == [1, 2, 3, 4, 5] * 2
    assert read_parquet(tmp_path, ["flag"], mergeSchema=True)["flag"].count() == 4


def test_other_files_are_named(save, tmp_path):
    FRAME.to_parquet(tmp_path / "a.parquet")
    save("notes", "readme.txt")
    with pytest.raises(DataError, match=r"readme\.txt cannot be read as Parquet.*pathGlobFilter"):
        read_parquet(tmp_path)
    assert len(read_parquet(tmp_path, pathGlobFilter="*.parquet")) == 5

import pytest

from orca.data import to_blocks
from orca.data._blocks import limits
from orca.data._blocks.owner import BlockOwner
from orca.errors import DataError
from tests.cluster import store
from tests.cluster.test_torch_estimator import make


def test_too_many_columns_are_refused_before_spark_runs(spark, monkeypatch):
    monkeypatch.setattr(limits, "MOST_COLUMNS", 2)
    df = spark.range(3).selectExpr("id a", "id b", "cast(raise_error('ran') as double) c")
    calls = [
        lambda: to_blocks(df),
        lambda: make().fit(df, feature_cols=["a", "b"], label_cols=["c"]),
        lambda: make().predict(df, feature_cols=["a", "b", "c"]),
    ]
    for call in calls:
        with pytest.raises(DataError, match=r"reads 3 columns .* limit is 2: .* array or vector"):
            call()
    assert to_blocks(df, ["a", "b"]).num_rows == 3


def test_too_many_blocks_are_refused(spark, monkeypatch):
    monkeypatch.setattr(limits, "MOST_BLOCKS", 2)
    df = spark.range(3, numPartitions=3)
    with pytest.raises(DataError, match=r"more than 2 blocks.*coalesce"):
        to_blocks(df)
    batches, keeper, counter = store.table_of(to_blocks(df.coalesce(2))), BlockOwner(), iter([2, 3])
    assert keeper._store(["id"], batches.to_batches(), counter).survey.rows == 3
    with pytest.raises(DataError, match="more than 2 blocks"):  # as they arrive, too
        keeper._store(["id"], batches.to_batches(), counter)

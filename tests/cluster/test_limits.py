import pyarrow as pa
import pytest

from orca.data import to_blocks
from orca.data._blocks import limits, stream
from orca.data._blocks.owner import BlockOwner
from orca.errors import DataError
from tests.cluster.test_torch_estimator import make


def test_too_many_columns_are_refused_before_spark_runs(spark, monkeypatch):
    monkeypatch.setattr(limits, "MAX_COLUMNS", 2)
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
    monkeypatch.setattr(limits, "MAX_BLOCKS", 2)
    df = spark.range(3, numPartitions=3)
    with pytest.raises(DataError, match=r"more than 2 blocks.*coalesce"):
        to_blocks(df)
    assert to_blocks(df.coalesce(2)).num_rows == 3

    owner = BlockOwner()  # It refuses them as they arrive, without waiting for the driver.
    send = stream.make_sender([owner.listen("conversion", ["id"], "127.0.0.1")], [None])
    partition = [pa.record_batch({"id": [0]})]
    assert send(partition) and send(partition)
    with pytest.raises(ConnectionError):
        send(partition)
    assert "more than 2 blocks" in str(owner.abort("conversion"))

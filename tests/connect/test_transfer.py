"""Converts Spark Connect DataFrames to Blocks, as a stream and through `staging_dir`."""

import os
import signal
import threading
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from pyspark.errors import PythonException
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from pyspark.sql.connect.readwriter import DataFrameWriter

from learn.data.table_stats import TableStats
from orca import OrcaContext
from orca.data import to_blocks
from orca.data._blocks import staging
from orca.errors import ArgumentError, DataError
from orca.learn._reporting.conversion import ConversionProgress
from ray_context import background
from tests.cluster import store
from tests.cluster.test_transfer import (  # noqa: F401
    ids,
    test_a_lost_block_owner_is_replaced,
    test_any_column_name_is_taken_literally,
    test_many_columns_of_numbers_arrive_exactly,
    test_no_rows_still_have_a_schema,
    test_rows_keep_their_order_whatever_the_partitions,
    test_sparse_vectors_stay_sparse,
    test_values_arrive_exactly,
)
from tests.connect.server import running_server
from tests.waiting import eventually

STREAMED = pytest.mark.parametrize("route", ["streamed"], indirect=True)
STAGED = pytest.mark.parametrize("route", ["staged"], indirect=True)


@pytest.fixture(autouse=True, params=["streamed", "staged"])
def route(request, spark, tmp_path, monkeypatch):
    """Runs each test on both routes, and checks that it leaves no staged file."""
    (folder := tmp_path / "staged [rows] 100%").mkdir()
    cluster = OrcaContext.get_ray_context().cluster
    if request.param == "staged":
        monkeypatch.setattr(cluster, "settings", replace(cluster.settings, staging_dir=str(folder)))
    yield
    assert not list(folder.iterdir())


def through_python(df, function):
    """Calls `function` with each batch's ids, in Spark's tasks."""

    def apply(batches):
        for batch in batches:
            function(batch["id"].to_pylist())
            yield batch

    return df.mapInArrow(apply, df.schema)


def test_every_type_arrives_as_spark_itself_collects_it(spark):
    rows = [(0, Vectors.dense(1, 2)), (1, None), (2, Vectors.sparse(2, {1: 5}))]
    columns = [
        *("tinyint(id)", "smallint(id)", "null", "double('nan')", "float(-0.0)", "id / 3BD"),
        *("date'1000-01-01'", "timestamp'0001-01-01 01:02:03.000004'", "interval 36 hours"),
        *("timestamp_ntz'1500-01-01 01:02:03.000004'", "array(timestamp'9999-01-01 00:00:00')"),
        *(
            "map('k', array(id, null))",
            "if(id = 1, null, struct(1 AS one, date'2020-02-29' AS day))",
        ),
        *("cast(array() AS array<string>)", "cast(map() AS map<string, int>)", "v"),
    ]
    df = spark.createDataFrame(rows, ["id", "v"]).selectExpr(
        *(f"{column} AS c{number}" for number, column in enumerate(columns))
    )
    spark.conf.set("spark.sql.session.timeZone", "America/New_York")
    blocks = to_blocks(df)
    expected, _ = df._to_table()  # toArrow adds a cast to UTC, which also fails on a null struct.
    spark.conf.unset("spark.sql.session.timeZone")
    assert repr(store.table_of(blocks).to_pylist()) == repr(expected.to_pylist())
    assert blocks.schema.types == expected.schema.types
    # A resumable run knows its rows by these hashes.
    assert blocks.fingerprint == TableStats.of(expected).fingerprint
    assert blocks.stats.unordered_hash == TableStats.of(expected).unordered_hash


def test_the_plan_runs_once_even_across_a_shuffle(spark, tmp_path):
    def record(values):
        with open(tmp_path / "seen", "a") as file:
            file.write("." * len(values))

    df = through_python(spark.range(100, numPartitions=2), record).repartition(3, "id").distinct()
    assert sorted(ids(to_blocks(df))) == list(range(100))
    assert len((tmp_path / "seen").read_text()) == 100


def test_the_users_failure_is_sparks_error_and_leaves_nothing(spark):
    def refuse_the_last(values):
        if values[-1] == 199_999:
            raise ValueError("the user's own fault")

    before = store.used_bytes()
    with pytest.raises(PythonException, match="the user's own fault"):
        to_blocks(through_python(spark.range(200_000, numPartitions=4), refuse_the_last))
    assert store.drains_to(before)


def test_progress_is_shown_and_ctrl_c_cancels_the_job(spark, tmp_path):
    def hang_in_the_last(values):
        if values == [2]:
            (tmp_path / "pid").write_text(str(os.getpid()))
            time.sleep(200)

    def interrupt():
        try:
            assert eventually(lambda: "2/3 tasks" in progress.status().facts, 60)
            assert eventually((tmp_path / "pid").exists)
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    progress = ConversionProgress("training data")
    interrupter = background.submit(interrupt)
    with pytest.raises(KeyboardInterrupt):
        to_blocks(through_python(spark.range(3, numPartitions=3), hang_in_the_last))
    interrupter.result()
    assert eventually(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())))
    assert ids(to_blocks(spark.range(2))) == [0, 1]


@STREAMED
def test_the_client_keeps_none_of_five_gigabytes(spark, tmp_path):
    rows, process = 6_250_000, psutil.Process()
    with (
        running_server(tmp_path, {"spark.driver.maxResultSize": "0"}) as server,
        SparkSession.builder.remote(server.url).create() as own,
    ):
        df = own.range(rows, numPartitions=200).withColumn("a", F.array_repeat("id", 100))
        to_blocks(df.limit(1))
        before = most = process.memory_info().rss
        conversion = background.submit(lambda: to_blocks(df))
        while not conversion.done():
            most = max(most, process.memory_info().rss)
            time.sleep(0.01)
        assert conversion.result().num_rows == rows
        assert most - before < 250e6


@STAGED
def test_the_files_of_one_partition_keep_their_order(spark, monkeypatch):
    monkeypatch.setitem(staging.WRITE_OPTIONS, "maxRecordsPerFile", "2")
    blocks = to_blocks(spark.range(23, numPartitions=2))
    assert len(blocks.refs) == 12
    assert ids(blocks) == list(range(23))


@STAGED
def test_a_folder_that_spark_does_not_share_gets_none_of_the_rows(spark, monkeypatch, tmp_path):
    write = DataFrameWriter.parquet

    def write_elsewhere(writer, address):
        write(writer, str(tmp_path / "server"), mode="append")

    monkeypatch.setattr(DataFrameWriter, "parquet", write_elsewhere)
    with pytest.raises(ArgumentError, match="this machine does not see it"):
        to_blocks(spark.range(100, 200))
    assert spark.read.parquet(str(tmp_path / "server")).collect() == [(0,)]


@STAGED
def test_a_file_that_an_executor_kept_is_missed(spark, monkeypatch):
    write = DataFrameWriter.parquet

    def write_all_but_the_third(writer, address):
        write(writer, address)
        for file in Path(address.removeprefix("file://")).glob("part-00002-*"):
            file.unlink()

    monkeypatch.setattr(DataFrameWriter, "parquet", write_all_but_the_third)
    with pytest.raises(DataError, match=r"wrote 30 rows .* 20 were found"):
        to_blocks(spark.range(30, numPartitions=3))

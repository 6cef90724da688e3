"""Tests of what only a real Spark can show: Arrow, shuffles, the cache, files and errors."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_equal
from py4j.protocol import Py4JJavaError
from pyspark.ml.linalg import Vectors

from learn.errors import ArgumentError, DataError
from orca.data import SharedValue, XShards
from orca.data.utils import spark_df_to_pd_sparkxshards as from_spark_df
from tests.orca.data.shards.samples import LAYOUTS, assert_holds, cut, shards_of, table

BIG = 2**53 + 1
TYPES = f"""
    select id as `a.b`, if(id = 0, null, {BIG} + id) as `b``ig`, if(id = 0, null, id) as small,
        array(id, null, {BIG}) as gaps, array(0.5d, double('nan')) as floats,
        timestamp'2020-06-01 03:00:00.000001' as t, date'2020-01-02' as d, 1.25 as money,
        if(id = 0, null, 'x') as s, if(id = 0, null, true) as flag, named_struct('k', id) as st
    from range(0, 8, 1, 2)
"""


def test_values_survive_the_way_from_spark_and_back(spark):
    df = spark.sql(TYPES)
    shards = from_spark_df(df)
    first, second = shards.collect()
    assert first["b`ig"].tolist() == [pd.NA, BIG + 1, BIG + 2, BIG + 3]
    assert first["small"].dtype == second["small"].dtype == np.float64
    row = second.iloc[0]
    assert row["gaps"].tolist() == [4, None, BIG]
    assert row["floats"].flags.writeable
    assert row["t"] == pd.Timestamp("2020-06-01 03:00:00.000001")
    assert (row["d"], row["money"]) == (datetime.date(2020, 1, 2), Decimal("1.25"))

    back = shards.to_spark_df()
    assert back.columns == df.columns
    assert repr(back.drop("small").collect()) == repr(df.drop("small").collect())


def test_shard_size_and_empty_partitions(spark, setting):
    setting("_shard_size", 4)
    found = from_spark_df(spark.range(0, 20, 1, 2).where("id >= 10")).collect()
    assert [f["id"].tolist() for f in found] == [[10, 11, 12, 13], [14, 15, 16, 17], [18, 19]]


@pytest.mark.slow
def test_a_time_zone_that_only_java_can_read(spark):
    before = spark.conf.get("spark.sql.session.timeZone")
    spark.conf.set("spark.sql.session.timeZone", "GMT+8")
    try:
        shards = from_spark_df(spark.sql("select timestamp_seconds(0) as t"))
        assert shards.first()["t"].tolist() == [pd.Timestamp("1970-01-01 08:00")]
        assert shards.to_spark_df().selectExpr("unix_seconds(t)").collect() == [(0,)]
    finally:
        spark.conf.set("spark.sql.session.timeZone", before)


@pytest.mark.slow
def test_vectors_and_no_rows_from_spark(spark):
    vectors = [Vectors.dense(1, 2), Vectors.sparse(2, {1: 3}), None]
    df = spark.createDataFrame([(vector, 1) for vector in vectors], ["v", "V"])
    assert from_spark_df(df).concat_to_pdf()["v"].tolist() == vectors
    none = from_spark_df(spark.sql(TYPES).limit(0))
    assert [(len(f), list(f)) for f in none.collect()] == [(0, spark.sql(TYPES).columns)]
    assert none.to_spark_df().count() == 0


@pytest.mark.slow
def test_to_spark_df_finds_one_type_for_all_shards(spark):
    parts = [
        {0: [1], "v": [None], "s": [None], "c": pd.Categorical(["a"]), "u": np.uint8([200])},
        {
            0: [0.5],
            "v": [np.array([1])],
            "s": ["x"],
            "c": pd.Categorical(["b"]),
            "u": np.uint8([1]),
        },
        {0: [None], "v": [[0.5]], "s": [None], "c": pd.Categorical(["a"]), "u": np.uint8([2])},
    ]
    df = shards_of(spark.sparkContext, [list(map(pd.DataFrame, parts)), []]).to_spark_df()
    assert (
        df.schema.simpleString() == "struct<0:double,v:array<double>,s:string,c:string,u:smallint>"
    )
    expected = [(1, None, None, "a", 200), (0.5, [1], "x", "b", 1), (None, [0.5], None, "a", 2)]
    assert list(map(tuple, df.collect())) == expected
    with pytest.raises(DataError, match="'mixed' cannot become a Spark column"):
        XShards.partition(pd.DataFrame({"mixed": [1, "a"]})).to_spark_df()


def test_a_transformation_leaves_its_parent_alone(spark):
    def add(shard, amount):
        shard["x"] += amount.value
        return shard

    parent = XShards.partition({"x": np.arange(4)})
    child = parent.transform_shard(add, SharedValue(10))
    assert_equal(child.collect(), [{"x": [10, 11]}, {"x": [12, 13]}])
    assert_equal(parent.collect(), [{"x": [0, 1]}, {"x": [2, 3]}])


def test_an_executors_error_reaches_the_driver_as_itself(spark):
    with pytest.raises(ArgumentError, match=r"^There is no 'y' in a dict .*position\.$"):
        XShards.partition({"x": np.arange(4)})["y"]


@pytest.mark.slow
def test_caches_do_not_pile_up_and_nothing_is_drawn_twice(spark):
    shards = XShards.partition(np.zeros(4)).transform_shard(
        lambda zeros: np.random.default_rng().random(len(zeros))
    )
    drawn, first = shards.collect(), shards.rdd.id()
    for _ in range(5):
        shards = shards.transform_shard(lambda shard: shard)
    cached = spark.sparkContext._jsc.getPersistentRDDs().keys()
    assert len([number for number in cached if number >= first]) <= 2
    assert_equal(shards.collect(), drawn)
    assert not shards.uncache().is_cached()


def test_repartition_and_zip(spark):
    shards = cut(spark.sparkContext, table(), [[1, 0, 39], []])
    assert [len(shard) for shard in shards.repartition(2).collect()] == [20, 20]
    pairs = shards.zip(XShards.partition(np.arange(40))).collect()
    assert [frame.index.tolist() for frame, _ in pairs] == [n.tolist() for _, n in pairs]


@pytest.mark.slow
def test_shuffles_give_pandass_answers(spark):
    frame, other = table(), table(1).iloc[:9, :2].assign(extra=range(9))
    shards = cut(spark.sparkContext, frame, LAYOUTS["ragged"])
    merged = shards.merge(XShards.partition(other), "outer")
    assert_holds(merged, frame.merge(other, "outer"), index=False)
    assert_holds(shards.deduplicates(), frame.drop_duplicates())
    counts = frame.groupby(7, dropna=False).size().reset_index(name="count")
    assert_holds(shards.group_by(7), counts, index=False)
    pd.testing.assert_frame_equal(shards.describe(), frame.describe())


@pytest.mark.slow
def test_pickles_come_back_in_order(spark, tmp_path):
    path = tmp_path / "a [1],b {x} %20*"
    shards = XShards.partition(np.arange(12), 6).save_pickle(path)
    loaded = XShards.load_pickle(path)
    assert_equal(loaded.collect(), np.split(np.arange(12), 6))
    assert loaded.num_partitions() == 6
    with pytest.raises(ArgumentError, match="exists already"):
        shards.save_pickle(path)
    with pytest.raises(ArgumentError, match="no saved shards"):
        XShards.load_pickle(tmp_path)


def test_the_ported_conversion_gives_shards_of_pandas_frames(spark):
    shards = from_spark_df(spark.range(0, 4, 1, 2))
    assert [frame.to_dict("list") for frame in shards.collect()] == [{"id": [0, 1]}, {"id": [2, 3]}]
    lists = shards.transform_shard(lambda frame: frame["id"].tolist())
    assert lists.repartition(1).collect() == [[0, 1, 2, 3]]


def test_an_error_in_a_function_shows_its_line_without_javas_stack(spark):
    with pytest.raises(Py4JJavaError) as caught:
        XShards.partition(np.arange(4), 1).transform_shard(lambda shard: {}["age"])
    assert str(caught.value) == "KeyError: 'age'"
    assert '{}["age"]' in caught.value.__notes__[0]
    assert [entry.path.name for entry in caught.traceback] == ["test_on_spark.py"]

"""Converts DataFrames to Blocks. tests/raydp runs the same tests through raydp."""

import datetime
import decimal

import pyarrow as pa
import pytest
import ray
from pyspark.errors import PythonException
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

from learn.data.table_stats import TableStats
from orca.data import to_blocks
from orca.data._blocks.blocks import BLOCK_BYTES
from orca.data._convert import spark_columns
from orca.errors import DataError
from tests.cluster import store
from tests.waiting import eventually


def convert(df, *columns):
    return to_blocks(df, columns or None)


def ids(blocks):
    return store.table_of(blocks)["id"].to_pylist()


def counted(df, counter):
    """Returns the same ids, passed through a UDF that counts them."""

    def count(value):
        counter.add(1)
        return value

    return df.select(F.udf(count, "long")("id").alias("id"))


def test_rows_keep_their_order_whatever_the_partitions(spark):
    df = spark.range(1000, numPartitions=7)
    wanted = [i for i in range(1000) if i < 3 or i > 600]
    skewed = convert(df.where("id < 3 or id > 600"))
    assert ids(skewed) == wanted
    assert skewed.num_rows == len(wanted)
    assert skewed.fingerprint == TableStats.of(pa.table({"id": wanted})).fingerprint
    assert ids(convert(df.orderBy(F.desc("id")))) == list(range(999, -1, -1))


def test_values_arrive_exactly(spark):
    moment = datetime.datetime(2020, 3, 8, 7, 30, tzinfo=datetime.UTC)
    rows = [
        (2**53 + 1, 1.5, "", decimal.Decimal("1.25"), [[1, 2]], moment, True, b"\x00"),
        (None, None, "naïve", None, [[], [3]], None, False, b""),
    ]
    schema = (
        "n long, f float, s string, d decimal(9,2), a array<array<int>>, t timestamp, "
        "b boolean, raw binary"
    )
    table = store.table_of(convert(spark.createDataFrame(rows, schema)))
    assert [tuple(row.values()) for row in table.to_pylist()] == rows
    assert table.schema.field("f").type == pa.float32()


def wide_rows(spark, rows=21):
    """Returns interleaved columns of numbers and text, with enough of some types to be packed."""
    kinds = {
        "float": (["float('nan')", "-0.0F", "float('-inf')", "null"], 20),
        "long": ([f"{2**53 + 1}L", f"{-(2**63)}L"], 17),
        "tinyint": (["null"] * 3, 16),
        "double": (["0.1D", "null"], 3),
        "boolean": (["null"], 17),
        "string": (["null"], 2),
    }
    columns = []
    for n in range(20):
        for kind, (values, count) in kinds.items():
            cases = " ".join(f"when {row} then {value}" for row, value in enumerate(values))
            value = f"case (id + {n}) % {rows} {cases} else id * 5 + {n} end"
            columns += [f"cast({value} AS {kind})"] * (n < count)
    names = ["null", "select", *(f"c{n}" for n in range(2, len(columns)))]
    return spark.range(rows, numPartitions=2).selectExpr(*columns).toDF(*names)


def test_many_columns_of_numbers_arrive_exactly(spark):
    df = wide_rows(spark)
    table = store.table_of(convert(df))
    assert table.schema.types == spark_columns.arrow_types(df.schema)
    assert repr(table.to_pylist()) == repr([row.asDict() for row in df.collect()])


def test_sparse_vectors_stay_sparse(spark):
    vectors = [Vectors.dense(1, 2, 3), Vectors.sparse(3, {1: 5}), Vectors.sparse(3, {})]
    blocks = convert(spark.createDataFrame([(v,) for v in vectors], ["v"]))
    assert store.table_of(blocks)["v"].to_pylist() == [
        {"type": 1, "size": None, "indices": None, "values": [1, 2, 3]},
        {"type": 0, "size": 3, "indices": [1], "values": [5]},
        {"type": 0, "size": 3, "indices": [], "values": []},
    ]


def test_any_column_name_is_taken_literally(spark):
    names = ["a.b", "a b", "t`ick", 'it\'s "q"', "größe", "x", "X", "_0", "*"]
    df = spark.range(1).select(*(F.lit(i) for i in range(11))).toDF(*names, "twice", "twice")
    blocks = convert(df, *reversed(names))
    assert blocks.schema.names == names[::-1]
    assert store.table_of(blocks).to_pylist() == [{name: i for i, name in enumerate(names)}]
    assert tuple(df.select(*map(spark_columns.quote, names[:5])).first()) == (0, 1, 2, 3, 4)


def test_a_column_that_arrow_cannot_hold_matters_only_if_selected(spark):
    df = spark.range(2).withColumn("gap", F.expr("interval '1-2' year to month"))
    assert ids(convert(df, "id")) == [0, 1]
    with pytest.raises(DataError, match="'gap' is of type interval"):
        convert(df, "id", "gap")


@pytest.mark.parametrize("empty", [lambda df: df.limit(0), lambda df: df.where("rand() > 1 + id")])
def test_no_rows_still_have_a_schema(spark, empty):
    df = spark.range(4).withColumn("a.b", F.array(F.lit(1.0)))
    blocks = convert(empty(df))
    assert blocks.num_rows == 0
    assert blocks.schema.names == ["id", "a.b"]
    assert blocks.schema.field("a.b").type.value_type == pa.float64()


def test_the_plan_runs_once_even_across_a_shuffle(spark):
    counter = spark.sparkContext.accumulator(0)
    df = counted(spark.range(100, numPartitions=2), counter).repartition(3, "id").distinct()
    assert sorted(ids(convert(df))) == list(range(100))
    assert counter.value == 100


def test_blocks_are_cut_by_bytes_and_freed_with_their_handle(spark):
    before, cached = store.used_bytes(), set(spark.sparkContext._jsc.getPersistentRDDs())
    # One batch of Spark's is larger than a block, and the last is far smaller.
    wide = spark.range(10_100, numPartitions=1).withColumn("a", F.array_repeat("id", 300))
    blocks = convert(wide)
    tables = ray.get(list(blocks.refs))
    assert len(tables) > 1
    assert all(t.nbytes < 1.1 * BLOCK_BYTES and t.schema == blocks.schema for t in tables)
    assert ids(blocks) == list(range(10_100))
    assert store.used_bytes() > BLOCK_BYTES
    assert set(spark.sparkContext._jsc.getPersistentRDDs()) <= cached
    del blocks, tables
    assert store.drains_to(before)


def test_the_users_failure_is_sparks_error_and_leaves_nothing(spark):
    def refuse_the_last(batches):
        for batch in batches:
            if batch["id"][-1].as_py() == 199_999:
                raise ValueError("the user's own fault")
            yield batch

    before = store.used_bytes()
    df = spark.range(200_000, numPartitions=4)
    with pytest.raises(PythonException, match="the user's own fault"):
        convert(df.mapInArrow(refuse_the_last, df.schema))
    assert store.drains_to(before)
    assert ids(convert(spark.range(2))) == [0, 1]


def test_a_cached_dataframe_is_converted_once_until_it_is_unpersisted(spark, tmp_path):
    source = tmp_path / "offset"

    def shifted(value):
        return value + int(source.read_text())

    before = store.used_bytes()
    df = spark.range(3, numPartitions=1).select(F.udf(shifted, "long")("id").alias("id"), F.lit(1))
    source.write_text("0")
    assert convert(df) is not convert(df)

    first = convert(df.cache(), "id")
    assert convert(df, "id") is first
    assert convert(df).schema.names == df.columns

    source.write_text("10")
    df.unpersist().cache()
    assert ids(convert(df, "id")) == [10, 11, 12]
    assert ids(first) == [0, 1, 2]

    del first
    df.unpersist()
    assert store.drains_to(before)


def test_a_lost_block_owner_is_replaced(spark):
    df = spark.range(3).cache()
    lost = convert(df)
    owner = lost.owners[0]
    ray.kill(owner)

    def is_dead():
        try:
            return not ray.get(owner.ping.remote(), timeout=10)
        except ray.exceptions.RayActorError:
            return True

    assert eventually(is_dead)
    again = convert(df)
    df.unpersist()
    assert again is not lost
    assert ids(again) == [0, 1, 2]

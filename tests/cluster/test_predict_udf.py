"""The UDF behind predict gets and returns exact values, and lets Spark optimize around it."""

import math
import os
from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F
from pyspark.sql import types as sql
from pyspark.sql.pandas.types import to_arrow_type

from learn.prediction.outputs import Ragged
from orca._predict import arrow_udf, spark_types
from orca._predict.spark import first_row
from tests.cluster.test_transfer import wide_rows

BIG, NAN = 2**53 + 1, "double('nan')"
# Each column has these values and a null.
VALUES = {
    "id": [f"{BIG}L", f"-{BIG}L"],
    "f": [f"float({NAN})", "float(0.1)"],
    "F": ["float('-0.0')", "float('inf')"],
    "a.`b`": [NAN, "0.1D"],
    "price": ["12345678901234567890.000000001BD"] * 2,
    "flag": ["true", "false"],
    "text": ["'naïve'", "''"],
    "raw": ["X'FF00'", "X''"],
    "day": ["date'0001-01-02'", "date'2024-02-29'"],
    # The first is in the hour that New York repeats, and the second is too late for nanoseconds.
    "at": ["timestamp'2024-11-03 06:30:00.123456Z'", "timestamp'2500-01-01 00:00:00Z'"],
    "local": ["timestamp_ntz'2024-03-10 02:30:00'"] * 2,
    "span": ["interval '1 02:03:04.5' day to second"] * 2,
    "ids": [f"array({BIG}L, null)", "array()"],
    "nested": [f"array(array({NAN}, null), null)", "array(array(1D))"],
    "tags": [f"map('k', {BIG}L, 'a', null)", "map('k', 1L)"],
    "pair": [f"named_struct('l', {BIG}L)", "named_struct('l', null)"],
    "nothing": ["null", "null"],
}
TEXT = sql.StructType().add("seen", "string")


def typed_rows(spark, names=VALUES):
    cases = (f"case id when 0 then {a} when 1 then {b} end" for a, b in map(VALUES.get, names))
    return spark.range(3, numPartitions=1).selectExpr(*cases).toDF(*names)


@pytest.mark.parametrize("left_out", [None, "raw"], ids=["17 in a struct", "16 arguments"])
def test_the_function_gets_the_arrow_that_map_in_arrow_gets(spark, left_out):
    names = [name for name in VALUES if name != left_out]

    def describe(table):
        columns = [[(str(c.type), repr(value)) for value in c.to_pylist()] for c in table.columns]
        return pa.array(map(repr, zip(*columns, strict=True)))

    def by_udf(tables):
        for table in tables:
            assert table.column_names == names
            yield pa.StructArray.from_arrays([describe(table)], ["_0"])

    def by_map(batches):
        return (pa.record_batch([describe(batch)], ["seen"]) for batch in batches)

    df = typed_rows(spark, names)
    result = arrow_udf.with_columns(df, names, by_udf, TEXT)
    assert result.schema.fields[:-1] == df.schema.fields
    expected = df.toDF(*(f"c{n}" for n in range(len(names)))).mapInArrow(by_map, TEXT).collect()
    assert result.select("seen").collect() == expected
    assert f"'{BIG}'" in expected[0].seen
    assert "'nan'" in expected[0].seen


def test_many_columns_of_numbers_reach_the_function_exactly(spark):
    def describe(tables):
        for table in tables:
            yield pa.StructArray.from_arrays([pa.array(map(repr, table.to_pylist()))], ["_0"])

    df = wide_rows(spark)
    inputs = df.columns[::-1]
    rows = arrow_udf.with_columns(df, inputs, describe, TEXT).collect()
    assert [row.seen for row in rows] == [repr({n: row[n] for n in inputs}) for row in df.collect()]


def test_the_first_row_is_exact(spark):
    row = first_row(typed_rows(spark), list(VALUES))
    assert row.select(["id", "ids", "tags"]).to_pylist() == [
        {"id": BIG, "ids": [BIG, None], "tags": [("k", BIG), ("a", None)]}
    ]
    assert row["at"].cast(pa.int64()).to_pylist() == [1730615400123456]
    assert first_row(typed_rows(spark).limit(0), ["id"]) is None


def test_nan_stays_nan_in_every_kind_of_output(spark):
    matrix = np.array([[np.nan, 1.0], [2.0, np.inf]])
    outputs = {
        "number": matrix[:, 0],
        "a.vector": matrix,
        "cube": matrix[:, None],
        "tokens": Ragged.of([matrix[0], np.empty(0)], (None,), matrix.dtype),
        "class": np.array([None, "cat"], object),
        "nested": {"v": matrix, "V": matrix[:, 1]},
    }
    schema = sql.StructType()
    for name, output in outputs.items():
        schema.add(name, spark_types.spark_type_of(output, False))
    struct = spark_types.to_arrow(outputs, to_arrow_type(spark_types.udf_type(schema)))
    df = spark.range(2, numPartitions=1)
    result = arrow_udf.with_columns(df, ["id"], lambda tables: (struct for _ in tables), schema)
    assert result.schema.fields[1:] == schema.fields
    nan, first, second = math.nan, *map(Vectors.dense, matrix)
    assert repr(list(map(tuple, result.collect()))) == repr(
        [
            (0, nan, first, [[nan, 1.0]], [nan, 1.0], None, sql.Row(v=first, V=1.0)),
            (1, 2.0, second, [[2.0, math.inf]], [], "cat", sql.Row(v=second, V=math.inf)),
        ]
    )


@pytest.mark.parametrize(
    ("through_pandas", "cause"),
    [
        (lambda batch: batch[0]["absent"], "KeyError"),
        (lambda batch: pd.DataFrame({"_0": batch[0], "_1": batch[1]}), "It changed some values"),
    ],
    ids=["fails", "changes values"],
)
@pytest.mark.slow
def test_a_spark_that_fails_the_trial_gives_the_same_results(
    spark, monkeypatch, caplog, through_pandas, cause
):
    class UntriedExecutors:
        pass

    def faulty(batches: Iterator[tuple[pd.Series, ...]]) -> Iterator[pd.DataFrame]:
        return map(through_pandas, batches)

    caplog.set_level("DEBUG", "orca")
    pandas_udf = F.pandas_udf
    monkeypatch.setattr(F, "pandas_udf", lambda function, dtype: pandas_udf(faulty, dtype))
    monkeypatch.delattr(F, "arrow_udf", raising=False)
    monkeypatch.setattr(arrow_udf, "executors_key", lambda session: UntriedExecutors)
    test_the_function_gets_the_arrow_that_map_in_arrow_gets(spark, left_out=None)
    test_nan_stays_nan_in_every_kind_of_output(spark)
    assert caplog.text.count("cannot run predict as a scalar UDF") == 1
    assert cause in caplog.text


def doubled(df, log):
    """Adds twice the column x as "prediction", and appends each x that it sees to `log`."""

    def double(tables):
        for table in tables:
            x = table["x"].to_numpy()
            with open(log, "a") as file:
                file.writelines(f"{value}\n" for value in x)
            yield pa.StructArray.from_arrays([pa.array(2 * x)], ["_0"])

    return arrow_udf.with_columns(df, ["x"], double, sql.StructType().add("prediction", "long"))


def test_a_row_is_predicted_once_and_only_if_the_other_filters_keep_it(spark, tmp_path):
    df = spark.range(20, numPartitions=2).selectExpr(
        "id", "id x", "id % 2 = 0 even", "string(raise_error('was read')) unused"
    )
    predicted = doubled(df, log := tmp_path / "log").where("prediction > 20").where("even")
    rows = predicted.select(df.id, "prediction", F.col("prediction") + 1).collect()
    assert list(map(tuple, rows)) == [(x, 2 * x, 2 * x + 1) for x in range(12, 20, 2)]
    assert sorted(map(int, log.read_text().split())) == list(range(0, 20, 2))


@pytest.mark.slow
def test_pandas_udfs_before_and_after_it_still_get_pandas(spark, tmp_path):
    def add_one(batches):
        for series in batches:
            assert isinstance(series, pd.Series)
            yield series + 1

    with pytest.warns(UserWarning, match="type hints"):
        plus = F.pandas_udf(add_one, "long", F.PandasUDFType.SCALAR_ITER)
    df = spark.range(12, numPartitions=6).select(plus("id").alias("x"))
    rows = doubled(df, tmp_path / "log").select(plus("prediction")).collect()
    assert [row[0] for row in rows] == [2 * (x + 1) + 1 for x in range(12)]


@pytest.mark.slow
def test_many_partitions_build_and_trace_a_keras_model_once_in_each_process(spark, tmp_path):
    from orca.learn.tf2 import Estimator

    def create(config):
        import keras

        class Doubler(keras.Model):
            def call(self, x):
                with (tmp_path / f"{os.getpid()}").open("a") as file:
                    file.write("traced\n")
                return 2 * x

        return Doubler()

    df = spark.range(1000, numPartitions=200)
    predicted = Estimator.from_keras(model_creator=create).predict(df, feature_cols=[["id"]])
    assert [row.prediction[0] for row in predicted.collect()] == list(range(0, 2000, 2))
    in_tasks = [file for file in tmp_path.iterdir() if file.name != str(os.getpid())]
    assert 1 <= len(in_tasks) <= 20  # Spark takes turns with the workers that earlier tests left.
    # Keras calls a subclassed model once more to build it.
    assert sum(len(file.read_text().split()) for file in in_tasks) <= 2 * len(in_tasks)

"""Each prediction sits beside its own row, and the other columns come back unchanged."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

from tests.conformance.reference import FEATURES, assert_close, frame, problem


def numbers(rows, name="prediction"):
    return np.ravel([row[name] for row in rows])


@pytest.mark.workerless
def test_an_order_that_changes_cannot_misalign(kit, spark):
    # Unlike rand(), this draws anew each time that the plan runs.
    ids = spark.range(100, numPartitions=3).orderBy(F.expr("reflect('java.lang.Math', 'random')"))
    predicted = kit.function("identity").predict(ids.coalesce(1), feature_cols=[["id"]])
    first, second = (predicted.select("*").collect() for _ in range(2))
    assert [row.id for row in first] != [row.id for row in second]
    for rows in (first, second):
        assert sorted(row.id for row in rows) == list(range(100))
        assert numbers(rows).tolist() == [row.id for row in rows]


@pytest.mark.workerless
def test_carried_columns_come_back_unchanged(kit, spark):
    assert spark.conf.get("spark.sql.session.timeZone") != "UTC"
    schema = (
        "x double, price decimal(38, 9), day date, at timestamp, big long, `a.b ``c``` string, "
        "raw binary, tags map<string, int>, pair struct<l: int, r: array<string>>"
    )
    rows = [
        (
            *(1.0, Decimal("12345678901234567890.000000001"), dt.date(1582, 10, 4)),
            *(dt.datetime(2024, 11, 3, 5, 30, 0, 123456), 2**53 + 1, "naïve", b"\xff\x00"),
            *({"k": 1}, (1, ["r", None])),
        ),
        (2.0, *[None] * 8),
    ]
    data = spark.createDataFrame(rows, schema).withMetadata("x", {"unit": "m"})
    predicted = kit.function("identity").predict(data, feature_cols=[["x"]])
    assert predicted.schema.fields[:-1] == data.schema.fields
    assert [row[:-1] for row in predicted.collect()] == [tuple(row) for row in data.collect()]


def test_predictions_keep_the_weights_of_the_call_and_outlive_the_estimator(kit, spark):
    x, y, weights = problem(6)
    with kit.linear(weights, "mse") as estimator:
        predicted = estimator.predict(frame(spark, x, y, [2, 4]), feature_cols=FEATURES)
        kit.fit(estimator, (x, y))
        assert not np.allclose(kit.weights(estimator)[0], weights)
    del estimator
    assert_close([numbers(predicted.collect())], [x @ weights[:, 0]])


@pytest.mark.workerless
def test_two_columns_go_to_two_inputs_or_to_one(kit, spark):
    data = spark.createDataFrame([(5.0, 1.0), (7.0, 9.0)], "a double, b double")
    for estimator in (kit.function("difference"), kit.linear(np.array([[1.0], [-1.0]]), "mse")):
        assert numbers(estimator.predict(data, feature_cols=["a", "b"]).collect()).tolist() == [
            4,
            -2,
        ]


@pytest.mark.workerless
def test_a_dict_of_outputs_gives_named_columns_with_their_shapes(kit, spark):
    data = spark.createDataFrame([([1.0, 2.0, 3.0, 4.0],)], "x array<double>")
    estimator = kit.function("summary")
    predicted = estimator.predict(data, feature_cols=["x"])
    [row] = predicted.collect()
    assert (row.total, row.square) == (10, [[1, 2], [3, 4]])
    assert estimator.predict(data.limit(0), feature_cols=["x"]).schema == predicted.schema


@pytest.mark.workerless
def test_a_second_call_on_plain_numbers_reads_no_row_until_it_must(kit, spark):
    estimator, data = kit.function("identity"), spark.range(3).selectExpr("double(id) x")
    first = estimator.predict(data, feature_cols=[["x"]])
    unread = data.selectExpr("double(raise_error('was read')) x")
    assert estimator.predict(unread, feature_cols=[["x"]]).dtypes == first.dtypes
    assert numbers(estimator.predict(data, feature_cols=[["x"]]).collect()).tolist() == [0, 1, 2]
    with pytest.raises(Exception, match="was read"):
        estimator.predict(unread.selectExpr("float(x) x"), feature_cols=[["x"]])


@pytest.mark.workerless
def test_nested_arrays_keep_their_shape(kit, spark):
    cube = np.arange(12.0).reshape(2, 2, 3)
    data = spark.createDataFrame([(cube.tolist(),), ((2 * cube).tolist(),)], ["x"])
    predicted = kit.function("row sum").predict(data, feature_cols=["x"])
    assert numbers(predicted.collect()).tolist() == [66, 132]


def test_dense_and_sparse_vectors_make_one_tensor_and_outputs_make_a_vector(kit, spark):
    vectors = [
        Vectors.dense(1, 2, 3),
        Vectors.sparse(3, {1: 5}),
        Vectors.dense(0, 0, 1),
        Vectors.sparse(3, {}),
    ]
    data = spark.createDataFrame([(vector, 1.0) for vector in vectors], ["x", "y"])
    estimator = kit.linear(np.eye(3), "ce", rate=0.0)
    kit.fit(estimator, data, feature_cols=["x"], label_cols=["y"])
    rows = estimator.predict(data, feature_cols=["x"], output_cols=["copy"]).collect()
    assert [row.x for row in rows] == vectors
    assert [row.copy for row in rows] == [Vectors.dense(vector.toArray()) for vector in vectors]


def test_pandas_and_numpy_come_back_as_they_came(kit):
    x, _, weights = problem(11)
    estimator = kit.linear(weights, "mse")
    assert_close([np.ravel(estimator.predict(x, batch_size=4))], [x @ weights[:, 0]])

    data = pd.DataFrame(x, columns=FEATURES, index=range(11, 0, -1)).assign(note="kept")
    predicted = estimator.predict(data, batch_size=4, feature_cols=FEATURES)
    pd.testing.assert_frame_equal(predicted.drop(columns="prediction"), data)
    assert "prediction" not in data
    assert_close([np.ravel(predicted["prediction"].tolist())], [x @ weights[:, 0]])

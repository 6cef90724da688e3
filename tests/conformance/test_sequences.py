"""Per-token and nested outputs come back from predict for every kind of input."""

import numpy as np
import pandas as pd
import pytest
import ray

from orca import OrcaContext
from tests.conformance.test_inputs import shards_of

# The first row, which gives a lazy result its types, has one token.
SENTENCES = [[6.0], [1.0, 2.0, 3.0, 4.0, 5.0], [7.0, 8.0, 9.0, 1.0], [2.0], [3.0, 4.0]]
DOUBLED = [[2 * token for token in sentence] for sentence in SENTENCES]
TABLE = pd.DataFrame({"x": SENTENCES})
PARTS = [TABLE[:1], TABLE[:0], TABLE[1:]]


def arguments():
    def pad(batch):
        longest = max(map(len, batch["x"]))
        return {"x": np.stack([np.pad(row, (0, longest - len(row))) for row in batch["x"]])}

    return {"batch_size": 2, "transform": pad}


def listed(rows):
    return [np.asarray(row).tolist() for row in rows]


@pytest.mark.workerless
def test_a_spark_column_has_each_rows_own_tokens(kit, spark):
    data = spark.createDataFrame([(row,) for row in SENTENCES], "x array<double>").coalesce(1)
    predicted = kit.function("tokens").predict(data, feature_cols=["x"], **arguments())
    assert predicted.dtypes[-1] == ("prediction", "array<double>")
    assert [row.prediction for row in predicted.collect()] == DOUBLED

    names = ["total", "rest"]
    estimator = kit.function("total and tokens")
    predicted = estimator.predict(data, feature_cols=["x"], output_cols=names, **arguments())
    assert predicted.dtypes[-1] == ("rest", "struct<ends:vector,tokens:array<double>>")
    rows = predicted.collect()
    assert [row.total for row in rows] == list(map(sum, SENTENCES))
    assert [row.rest.tokens for row in rows] == DOUBLED
    assert [list(row.rest.ends) for row in rows] == [[row[0], row[-1]] for row in SENTENCES]


def test_pandas_and_numpy_have_each_rows_own_tokens(kit):
    estimator = kit.function("tokens")
    assert listed(estimator.predict(TABLE["x"].to_numpy(), **arguments())) == DOUBLED
    predicted = estimator.predict(TABLE, feature_cols=["x"], **arguments())
    assert listed(predicted["prediction"]) == DOUBLED


@pytest.mark.slow
@pytest.mark.workerless
def test_shards_have_each_rows_own_tokens(kit, spark):
    estimator = kit.function("tokens")
    frames = estimator.predict(shards_of(spark, PARTS), feature_cols=["x"], **arguments())
    assert pd.concat(frames.collect())["prediction"].tolist() == DOUBLED
    dicts = shards_of(spark, [{"x": part["x"].to_numpy()} for part in PARTS])
    shards = estimator.predict(dicts, **arguments()).collect()
    assert listed(row for shard in shards for row in shard["prediction"]) == DOUBLED


@pytest.mark.slow
@pytest.mark.workerless
def test_a_ray_dataset_has_each_rows_own_tokens(kit, spark):
    OrcaContext.get_ray_context()
    data, given = ray.data.from_pandas(PARTS), {"feature_cols": ["x"], **arguments()}
    rows = kit.function("tokens").predict(data, **given).take_all()
    assert listed(row["prediction_result"] for row in rows) == DOUBLED
    nested = kit.function("total and tokens").predict(data, output_cols=["total", "rest"], **given)
    assert listed(row["rest"]["tokens"] for row in nested.take_all()) == DOUBLED

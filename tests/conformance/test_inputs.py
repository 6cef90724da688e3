"""XShards and Ray Datasets keep the guarantees, and predict gives back their kind."""

import numpy as np
import pandas as pd
import pytest
import ray

from orca import OrcaContext
from orca.data import SparkXShards
from orca.errors import ArgumentError, DataError
from tests.conformance.reference import FEATURES, assert_close, descend, in_order, problem

SIZES = [0, 9, 0, 1, 11]
COLUMNS = {"feature_cols": FEATURES, "label_cols": ["y"]}


def spans(sizes):
    return [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]


def frames(x, y, sizes=SIZES):
    whole = pd.DataFrame(x, columns=FEATURES).assign(y=y, id=range(len(y)))
    return [whole[span] for span in spans(sizes)]


def shards_of(spark, shards):
    return SparkXShards(spark.sparkContext.parallelize(shards, 3))


class DictShards:
    fit = predict = {}  # noqa: RUF012

    def make(self, spark, x, y):
        return shards_of(spark, [{"x": x[s], "y": y[s]} for s in spans(SIZES)])

    def read(self, predicted):
        shards = predicted.collect()
        assert [len(shard["prediction"]) for shard in shards] == SIZES
        return [np.concatenate([np.ravel(s[key]) for s in shards]) for key in ("y", "prediction")]


class PandasShards:
    fit, predict = COLUMNS, {"feature_cols": FEATURES}

    def make(self, spark, x, y):
        return shards_of(spark, frames(x, y))

    def read(self, predicted):
        shards = predicted.collect()
        assert [list(s) for s in shards] == [[*FEATURES, "y", "id", "prediction"]] * len(SIZES)
        whole = pd.concat(shards)
        assert all(isinstance(cell, float | list) for cell in whole["prediction"].tolist())
        return whole["y"], np.ravel(whole["prediction"].tolist())


class RayDataset(PandasShards):
    def make(self, spark, x, y):
        OrcaContext.get_ray_context()
        return ray.data.from_pandas(frames(x, y))

    def read(self, predicted):
        rows = predicted.take_all()
        return [row["y"] for row in rows], np.ravel([row["prediction_result"] for row in rows])


KINDS = pytest.mark.parametrize(
    "kind", [DictShards(), PandasShards(), RayDataset()], ids=lambda kind: type(kind).__name__
)


@KINDS
def test_each_kind_gives_the_answer_of_one_process(kit, spark, kind):
    x, y, weights = problem(sum(SIZES))
    data, estimator = kind.make(spark, x, y), kit.linear(weights, "mse")
    [epoch] = kit.fit(
        estimator, data, batch_size=8, shuffle=False, validation_data=data, **kind.fit
    )
    expected = descend(weights, x, y, "mse", in_order(len(y), 8))
    assert_close(kit.weights(estimator), expected)
    error = np.mean(((x @ expected[0] + expected[1])[:, 0] - y) ** 2)
    assert epoch["val_loss"] == pytest.approx(error, rel=1e-4)
    assert kit.evaluate(estimator, data, **kind.fit)["loss"] == pytest.approx(error, rel=1e-4)

    shuffled = [kit.linear(weights, "mse") for _ in range(2)]
    kit.fit(shuffled[0], data, batch_size=4, **kind.fit)
    kit.fit(shuffled[1], (x, y), batch_size=4)
    assert_close(*map(kit.weights, shuffled))


@pytest.mark.workerless
@KINDS
def test_predictions_lie_beside_their_rows_in_the_same_kind(kit, spark, kind):
    x, y, weights = problem(sum(SIZES))
    data = kind.make(spark, x, y)
    predicted = kit.linear(weights, "mse").predict(data, batch_size=4, **kind.predict)
    assert isinstance(predicted, SparkXShards | ray.data.Dataset)
    assert_close(kind.read(predicted), [y, x @ weights[:, 0]])


@pytest.mark.workerless
@KINDS
def test_bad_rows_are_refused_before_training(kit, spark, kind):
    x, y, weights = problem(sum(SIZES))
    x[-1, 1] = np.nan
    with pytest.raises(DataError, match=r"has 1 (NaN|null)"):
        kit.fit(kit.linear(weights, "mse"), kind.make(spark, x, y), **kind.fit)
    with pytest.raises(ArgumentError, match="names 'z', which is not a column"):
        kit.fit(
            kit.linear(weights, "mse"), kind.make(spark, x, y), feature_cols="z", label_cols="y"
        )

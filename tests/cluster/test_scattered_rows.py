"""Converts XShards and Ray Datasets to Blocks and back, with values that only they can hold."""

import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray
import torch
from pyspark.ml.linalg import Vectors
from torch import nn

from orca import OrcaContext
from orca.data import XShards, spark_df_to_ray_dataset, to_blocks
from orca.data._convert.shard_tasks import attach_predictions
from orca.data.tf.data import Dataset
from orca.errors import ArgumentError, DataError
from orca.learn.pytorch import Estimator
from tests.conformance.keras_kit import KerasKit
from tests.conformance.reference import assert_close, descend, in_order, problem
from tests.conformance.test_inputs import shards_of
from tests.conformance.torch_kit import TorchKit


def rows_of(blocks):
    return pa.concat_tables(ray.get(list(blocks.refs))).to_pydict()


def test_shards_of_different_types_get_one_and_the_fingerprint_of_the_whole(spark):
    parts = [pd.DataFrame({"a": [1, 2], "b": [None] * 2}), pd.DataFrame({"b": ["x"], "a": [0.5]})]
    blocks = to_blocks(shards_of(spark, [*parts, pd.DataFrame()]))
    assert rows_of(blocks) == {"a": [1.0, 2.0, 0.5], "b": [None, None, "x"]}
    assert blocks.fingerprint == to_blocks(pd.DataFrame(rows_of(blocks))).fingerprint


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ([{"x": np.array([1])}, {"x": np.array(["a"])}], "'x' has the types int64 and string"),
        ([{"x": np.array([2**53 + 1])}, {"x": np.array([0.5])}], "'x' is int64 in some shards"),
        ([{"x": np.ones(1)}, {"z": np.ones(1)}], r"One shard holds \['x'\] and another \['z'\]"),
        ([{"x": np.ones(0)}], "is empty"),
        (["text"], "must be a pandas DataFrame or a dict"),
    ],
)
@pytest.mark.slow
def test_shards_that_do_not_make_one_table_are_refused(spark, shards, message):
    with pytest.raises((ArgumentError, DataError), match=message):
        to_blocks(shards_of(spark, shards))


@pytest.mark.slow
def test_shards_with_several_inputs_and_outputs(spark):
    a, c = np.arange(6.0).reshape(3, 2), np.ones((3, 2))

    class Two(nn.Module):
        def forward(self, first, second):
            return first + second, first * 2

    predicted = Estimator.from_torch(model=Two).predict(XShards.partition({"x": (a, c)}, 2))
    for key, expected in (("output_0", a + 1), ("output_1", a * 2)):
        np.testing.assert_array_equal(np.concatenate(predicted[key].collect()), expected)


def test_a_prediction_replaces_nothing_in_a_shard():
    shard, output = {"x": np.ones(2), "y": np.ones(2)}, {"y": np.zeros(2)}
    np.testing.assert_equal(attach_predictions(shard, output, None), shard | {"prediction": output})
    np.testing.assert_equal(
        attach_predictions(np.ones(2), np.zeros(2), None), {"x": [1, 1], "prediction": [0, 0]}
    )
    with pytest.raises(ArgumentError, match="has a column 'y' already"):
        attach_predictions(shard, output, ["y"])


@pytest.mark.slow
def test_a_lazy_dataset_keeps_its_order_and_gets_the_cores_of_an_idle_estimator(spark):
    x, y, weights = problem(24)

    def late_first(batch):
        time.sleep(0.5 * (0 in batch["id"]))
        return {"x": x[batch["id"]], "y": y[batch["id"]]}

    estimator = TorchKit().linear(weights, "mse", workers=3)
    estimator.evaluate((x, y))  # its workers now hold every core
    data = ray.data.range(24, override_num_blocks=4).map_batches(late_first, batch_size=None)
    estimator.fit(data, batch_size=5, shuffle=False, feature_cols=["x"], label_cols=["y"])
    assert_close(TorchKit().weights(estimator), descend(weights, x, y, "mse", in_order(24, 5)))
    assert not data.context.execution_options.preserve_order
    assert ray.get(ray.remote(lambda: "ran").remote(), timeout=30) == "ran"


@pytest.mark.slow
def test_a_spark_dataframe_becomes_a_dataset_in_its_order(spark):
    rows = [(2**53 + n, f"é{n}", Vectors.sparse(2, [1], [n])) for n in range(5)]
    df = spark.createDataFrame(spark.sparkContext.parallelize(rows, 7), ["a.b", "text", "v"])
    dataset = spark_df_to_ray_dataset(df)
    expected = {"a.b": [r[0] for r in rows], "text": [r[1] for r in rows]}
    assert rows_of(to_blocks(dataset)) == expected | {"v": [[0, n] for n in range(5)]}
    assert spark_df_to_ray_dataset(df.limit(0)).columns() == df.columns


@pytest.mark.slow
def test_tensor_columns_of_a_dataset_are_arrays(spark):
    OrcaContext.get_ray_context()
    images = np.arange(24, dtype="f4").reshape(3, 2, 4)
    by_pandas = pd.DataFrame({"data": list(images)})
    for dataset in (ray.data.from_numpy(images), ray.data.from_pandas(by_pandas)):
        assert rows_of(to_blocks(dataset)) == {"data": images.tolist()}


@pytest.mark.slow
def test_a_collate_function_also_serves_predict_and_may_sort(spark):
    def collate(rows):
        rows = sorted(rows, key=lambda row: len(row[0]))
        lengths = torch.tensor([[float(len(text))] for text, _ in rows])
        return lengths, torch.tensor([float(label) for _, label in rows])

    texts = ["ccc", "", "dddd", "a"]
    df = spark.createDataFrame([(text, 1.0) for text in texts], "text string, y double")
    estimator = Estimator.from_torch(
        model=nn.Identity, loss=nn.L1Loss, config={"collate_fn": collate}, workers_per_node=2
    )
    predicted = estimator.predict(df, feature_cols=["text"]).collect()
    assert [row.prediction for row in predicted] == [3, 0, 4, 1]
    loss = estimator.evaluate(df, feature_cols=["text"], label_cols=["y"])["val_loss"]
    assert loss == pytest.approx(np.mean([2, 1, 3, 0]))


@pytest.mark.slow
def test_a_dataset_of_tensor_slices_is_mapped_and_trained_on(spark):
    x, y, weights = problem(11)
    shards = XShards.partition({"half": x / 2, "target": y}, 2)
    data = Dataset.from_tensor_slices(shards).map(lambda row: (row["half"], row["target"]))
    data = data.map(lambda half, target: (2 * half, target))
    kit = KerasKit("keras")
    estimator = kit.linear(weights, "mse")
    estimator.fit(data, batch_size=4, shuffle=False, verbose=0)
    expected = descend(weights, x, y, "mse", in_order(11, 4))
    assert_close(kit.weights(estimator), expected)
    predicted = estimator.predict(data)["prediction"].collect()
    assert_close([np.concatenate(predicted)], [x @ expected[0] + expected[1]])

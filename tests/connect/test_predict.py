"""predict through Spark Connect, for estimators, predictors and Spark ML stages."""

import pytest
import torch
from pyspark.sql import SparkSession

from orca.errors import ContextError, MissingPackageError
from orca.learn.pytorch import Estimator
from orca.learn.pytorch._framework import TorchFramework
from ray_context.spark import connect_calls
from tests.cluster.test_export import test_a_saved_export_scores_a_data_frame  # noqa: F401
from tests.cluster.test_predict_udf import (  # noqa: F401
    test_a_row_is_predicted_once_and_only_if_the_other_filters_keep_it,
    test_a_spark_that_fails_the_trial_gives_the_same_results,
    test_many_columns_of_numbers_reach_the_function_exactly,
    test_nan_stays_nan_in_every_kind_of_output,
    test_the_first_row_is_exact,
    test_the_function_gets_the_arrow_that_map_in_arrow_gets,
)
from tests.conformance.reference import assert_close
from tests.connect.server import running_server
from tests.orca.ml.tables import columns, outputs, stage, table


def numbered_table(rows):
    """An estimator whose model has 1 kB of weights for each id, and returns the id."""

    def create(config):
        weights = torch.arange(rows, dtype=torch.float32)[:, None].repeat(1, 256)
        table = torch.nn.Embedding.from_pretrained(weights)
        return torch.nn.Sequential(table, torch.nn.AdaptiveMaxPool1d(1))

    return Estimator.from_torch(model=create)


def test_500_mb_of_weights_are_uploaded_once(spark, monkeypatch):
    uploads, add = [], spark.addArtifacts
    monkeypatch.setattr(spark, "addArtifacts", lambda p, **k: (uploads.append(p), add(p, **k)))
    estimator, df = numbered_table(500_000), spark.range(1, 500_000, 200_000, numPartitions=1)
    estimator.predict(df, feature_cols=["id"], batch_size=1)
    rows = estimator.predict(df, feature_cols=["id"], batch_size=2).collect()
    assert list(map(tuple, rows)) == [(n, n) for n in (1, 200_001, 400_001)]
    assert len(uploads) == 1


def test_a_stage_fits_and_transforms_but_is_not_saved(spark, tmp_path):
    df, x, y = table(spark, "ce")
    model = stage("torch", "ce", featuresCols=["a", "b", "c"]).fit(df)
    assert_close(columns(model.transform(df), "rawPrediction"), [outputs(x, y, "ce")])
    for call in (model.write().overwrite().save, model.load):
        with pytest.raises(ContextError, match="cannot be saved or loaded through Spark Connect"):
            call(tmp_path)
    assert tmp_path.exists()


def test_a_server_without_the_framework_is_reported_at_once(spark, monkeypatch):
    monkeypatch.setattr(TorchFramework, "package", "absent")
    with pytest.raises(MissingPackageError, match="server's executors cannot import absent"):
        numbered_table(2).predict(spark.range(2), feature_cols=["id"])


def test_a_server_without_orca_and_then_a_lost_one(spark, tmp_path, monkeypatch):
    estimator = numbered_table(2)
    with running_server(tmp_path, python_path="") as server:
        other = SparkSession.builder.remote(server.url).create()
        df = other.range(2)
        with pytest.raises(MissingPackageError, match=r"cannot import orca.*connect-server"):
            estimator.predict(df, feature_cols=["id"])
    other.client.set_retry_policies([])
    monkeypatch.setattr(connect_calls, "ANSWER_SECONDS", 5)
    with pytest.raises(ContextError, match="session is lost"):
        estimator.predict(df, feature_cols=["id"])
    rows = estimator.predict(spark.range(2, numPartitions=1), feature_cols=["id"]).collect()
    assert [row.prediction for row in rows] == [0, 1]

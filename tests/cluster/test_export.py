"""`output=` on every kind of input, and a predictor that agrees with its estimator in Spark."""

import numpy as np
import pytest
import ray
import torch
from pyspark.ml.linalg import Vectors
from torch import nn

import orca
from orca.data import TabularPreprocessor, XShards
from orca.errors import DataError
from orca.learn.pytorch import Estimator
from tests.orca.predict.export.estimators import CLASSES, FEATURES, people, predictions
from tests.orca.predict.export.test_predictor import EXPORTS, LABELS

SCHEMA = "age long, job string, user int, joined timestamp, income string"


def people_in(spark):
    frame = people().assign(joined=people()["joined"].dt.tz_localize("UTC")).astype(object)
    rows = frame.where(frame.notna(), None).itertuples(index=False)
    rows = [(*row[:3], row.joined.to_pydatetime(), row.income) for row in rows]
    return spark.createDataFrame(rows, SCHEMA).coalesce(2)


def column(df):
    return [row.prediction for row in df.collect()]


def test_a_saved_export_scores_a_data_frame(spark):
    predictor, df = orca.load_predictor(EXPORTS / "onnx"), people_in(spark)
    scored = predictor.predict(df.withColumnRenamed("job", "JOB"), output="class")
    assert column(scored) == LABELS
    with pytest.raises(DataError, match="no column 'age'"):
        predictor.predict(df.drop("age"))


@pytest.mark.slow
def test_from_raw_rows_to_a_predictor(spark, tmp_path):
    df = people_in(spark)
    with Estimator.from_torch(
        model=lambda config: nn.Linear(config["num_features"], config["num_classes"]),
        loss=nn.CrossEntropyLoss(),
        optimizer=lambda model, config: torch.optim.Adam(model.parameters(), 0.3),
        preprocessor=TabularPreprocessor(),
    ) as estimator:
        estimator.fit(df, feature_cols=FEATURES, label_cols=["income"], epochs=20)
        labels, frame = people()["income"].tolist(), people()
        frame["joined"] = frame["joined"].dt.tz_localize("UTC")
        assert estimator.predict(frame, output="class")["prediction"].tolist() == labels
        assert estimator.predict(frame[:0], output="class").empty
        logits = torch.tensor(predictions(estimator.predict(frame)))
    assert [CLASSES[number] for number in logits.argmax(1)] == labels
    assert column(estimator.predict(df, output="class")) == labels
    shards = estimator.predict(XShards.partition(frame, 2), output="class").collect()
    assert [label for shard in shards for label in shard["prediction"]] == labels
    dataset = estimator.predict(ray.data.from_pandas(frame), output="class")
    assert [row["prediction_result"] for row in dataset.take_all()] == labels

    predictor = orca.load_predictor(estimator.export(tmp_path))
    scored = [each.predict(df, output="probability") for each in (estimator, predictor)]
    assert scored[0].schema == scored[1].schema
    for each in scored:
        np.testing.assert_allclose(column(each), logits.softmax(1), atol=1e-5)
    assert predictor.predict(df.limit(0), output="class").dtypes[-1] == ("prediction", "string")
    with pytest.raises(DataError, match="'age' has the type"):
        predictor.predict(df.withColumn("age", df.job))


@pytest.mark.slow
def test_vectors_without_a_preprocessor(spark, tmp_path):
    vectors = [Vectors.dense(1, 2), Vectors.sparse(2, {1: 5})]
    df = spark.createDataFrame([(vector, 3, 1.0) for vector in vectors], ["x", "n", "y"])
    with Estimator.from_torch(
        model=nn.Linear(3, 1), loss=nn.BCEWithLogitsLoss(), optimizer=torch.optim.SGD
    ) as estimator:
        estimator.fit(df, feature_cols=["x", "n"], label_cols=["y"])
    expected = estimator.get_model()(torch.tensor([[1.0, 2, 3], [0, 5, 3]])).sigmoid().detach()
    predictor = orca.load_predictor(estimator.export(tmp_path))
    for each in (estimator, predictor):
        found = column(each.predict(df, output="probability"))
        np.testing.assert_allclose(found, expected[:, 0], atol=1e-5)
    found = predictions(predictor.predict(df.toPandas(), output="probability"))
    np.testing.assert_allclose(found, expected[:, 0], atol=1e-5)

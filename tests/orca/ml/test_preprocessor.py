"""Tests the stages on a raw table, with `preprocessor=` and `output=`."""

import json
from pathlib import Path

import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel

from orca.data import TabularPreprocessor
from orca.errors import ArgumentError
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import Callback
from orca.ml import KerasEstimator, TorchEstimator, TorchModel
from tests.conformance.reference import assert_close
from tests.orca.ml.tables import columns, outputs, stage, table
from tests.serving import raw_table as raw

pytestmark = pytest.mark.slow

SAMPLES = Path(__file__).parents[2] / "fixtures" / "stages-format-2"
PARAMS = {
    "preprocessor": raw.preprocessor(),
    "featuresCols": raw.FEATURES,
    "labelCol": "y",
    "config": {"lr": raw.RATE},
    "epochs": raw.EPOCHS,
    "batchSize": raw.FULL_BATCH,
}


def raw_stage(framework="torch", **params):
    if framework == "torch":
        return TorchEstimator(**raw.torch_creators(), **PARAMS | params)
    return KerasEstimator(modelCreator=raw.keras_model, **PARAMS | params)


def predicted(spark, model, name="prediction"):
    rows = spark.createDataFrame(raw.NEW, raw.SCHEMA).coalesce(1).select(raw.FEATURES[::-1])
    return [row[name] for row in model.transform(rows).collect()]


@pytest.mark.parametrize("framework", ["torch", "keras"])
def test_a_saved_pipeline_takes_raw_rows(spark, tmp_path, trusting, framework):
    fitted = Pipeline(stages=[raw_stage(framework, output="class")]).fit(raw.training_frame(spark))
    fitted.save(str(tmp_path / "pipeline"))
    [model] = PipelineModel.load(str(tmp_path / "pipeline")).stages
    assert predicted(spark, model) == raw.classes()
    assert_close([predicted(spark, model.setOutput("probability"))], [raw.probabilities()])
    assert predicted(spark, model.setOutput(None)) == raw.logits().argmax(axis=1).tolist()
    assert model.getPreprocessor().vocabularies["job"].to_pylist() == ["cook", "nurse", "pilot"]
    [code] = tmp_path.glob("pipeline/stages/*/code.pkl")
    assert b"Preprocessor" not in code.read_bytes()


def test_each_fit_learns_from_its_own_training_rows(spark):
    df = raw.training_frame(spark).selectExpr("*", "user = 1001 as held_out")
    model = raw_stage(validationIndicatorCol="held_out").fit(df)
    train = [row for row in raw.TRAIN if row[3] != 1001]
    assert_close([predicted(spark, model, "rawPrediction")], [raw.logits(train=train)])


def test_a_mistake_is_refused_before_the_first_step(spark, tmp_path):
    class Marks(Callback):
        def before_run(self, runner):
            (tmp_path / "trained").touch()

    with pytest.raises(ArgumentError, match="has a column 'job' already"):
        raw_stage(predictionCol="job", callbacks=[Marks()]).fit(raw.training_frame(spark))
    assert not (tmp_path / "trained").exists()
    with pytest.raises(ArgumentError, match="output='class' is for a classifier"):
        stage("torch", "mse", featuresCols=list("abc"), output="class").fit(table(spark, "mse")[0])
    with pytest.raises(ArgumentError, match="Pass an instance"):
        raw_stage(preprocessor=TabularPreprocessor)


def test_a_function_is_saved_with_the_model(spark, tmp_path, trusting):
    def halve(batch):
        return batch | {name: batch[name] / 2 for name in "abc"}

    df, x, y = table(spark, "bce")
    params = {"featuresCols": list("abc"), "preprocessor": halve, "output": "probability"}
    stage("torch", "bce", workersPerNode=1, **params).save(tmp_path / "stage")
    TorchEstimator.load(tmp_path / "stage").fit(df).save(tmp_path / "model")
    found = columns(TorchModel.load(tmp_path / "model").transform(df), "prediction")
    assert_close(found, [1 / (1 + np.exp(-outputs(x / 2, y, "bce")[:, 0]))])


def test_a_stage_stores_a_tabular_preprocessor_without_pickle(spark, tmp_path, trusting):
    fitted = TorchModel.load(SAMPLES / "torch-model").getPreprocessor()
    unfitted = TabularPreprocessor(ids=["user"], one_hot="job", min_count=2, max_categories=9)
    for name, preprocessor in {"fitted": fitted, "unfitted": unfitted}.items():
        raw_stage(preprocessor=preprocessor).save(tmp_path / name)
        assert b"Preprocessor" not in (tmp_path / name / "code.pkl").read_bytes()
        assert repr(TorchEstimator.load(tmp_path / name).getPreprocessor()) == repr(preprocessor)


def test_the_samples_of_format_2_still_work(spark, trusting):
    [metadata] = SAMPLES.glob("torch-model/metadata/part-*")
    assert json.loads(metadata.read_text())["orca"]["format"] == 2
    assert predicted(spark, TorchModel.load(SAMPLES / "torch-model")) == raw.classes()
    refitted = TorchEstimator.load(SAMPLES / "torch-estimator").fit(raw.training_frame(spark))
    assert predicted(spark, refitted) == raw.classes()
    # The file of weights is an estimator's, so an estimator can load it with its preprocessor.
    estimator = Estimator.from_torch(model=raw.torch_model)
    estimator.load(SAMPLES / "torch-model" / "weights.pt")
    assert estimator.preprocessor.config["num_classes"] == 3

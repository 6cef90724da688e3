"""Tests loading stages in another process, from an earlier release, and from damaged files."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tf_keras  # noqa: F401  (it registers classes, which a Keras 3 model must not save)
import torch
from pyspark.ml import Pipeline
from pyspark.ml.feature import StandardScaler, VectorAssembler
from scipy.special import softmax

from orca.errors import CheckpointError
from orca.ml import KerasModel, TorchEstimator, TorchModel
from tests.conformance.reference import assert_close
from tests.orca.ml.tables import FRAMEWORKS, columns, outputs, stage, table

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
SAMPLES = ROOT / "tests" / "fixtures" / "stages-format-1"


def test_a_pipeline_scores_batches_and_streams_in_a_new_process(spark, tmp_path):
    df, x, y = table(spark, "ce")
    df.repartition(2).write.parquet(str(tmp_path / "rows"))
    for framework in FRAMEWORKS:
        net = stage(framework, "ce")
        name = "model" if framework == "torch" else "modelCreator"
        creator = net.getOrDefault(name)
        stages = [
            VectorAssembler(inputCols=list("abc"), outputCol="joined"),
            StandardScaler(inputCol="joined", outputCol="features"),
            net.setParams(**{name: lambda config, creator=creator: creator(config)}),
        ]
        Pipeline(stages=stages).fit(df).save((tmp_path / framework).as_uri())

    [code] = tmp_path.glob("keras/stages/*/code.pkl")
    assert b"keras.src" not in code.read_bytes()

    command = [sys.executable, "-m", "tests.orca.ml.scoring_job", tmp_path, *FRAMEWORKS]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert not ended.returncode, ended.stderr[-5000:]
    found = json.loads((tmp_path / "found.json").read_text())
    probs = softmax(outputs(x / x.std(axis=0, ddof=1), y, "ce"), axis=1)
    for result in map(found.get, FRAMEWORKS):
        assert result["triggers"] >= 2
        assert_close([result["batch"], result["stream"]], [probs, probs])
    assert "java" in found["processes"]
    assert not found["ray"] and not {"raylet", "gcs_server"} & set(found["processes"])


@pytest.mark.parametrize(("name", "kind"), [("torch", TorchModel), ("keras", KerasModel)])
def test_a_model_of_format_1_still_predicts(spark, trusting, name, kind):
    df, x, y = table(spark, "ce")
    model = kind.load(SAMPLES / f"{name}-model")
    assert_close(columns(model.transform(df), "rawPrediction"), [outputs(x, y, "ce")])
    assert (model.getEpochs(), model.history.index.tolist()) == (3, [1, 2, 3])


def test_an_estimator_of_format_1_still_fits(spark, trusting):
    df, x, y = table(spark, "ce")
    model = TorchEstimator.load(SAMPLES / "torch-estimator").fit(df)
    assert_close(columns(model.transform(df), "rawPrediction"), [outputs(x, y, "ce")])


def test_no_saved_code_runs_without_trust(spark, tmp_path, monkeypatch):
    marker, path = tmp_path / "unpickled", str(tmp_path / "pipeline")

    class TouchesMarker:
        def __reduce__(self):
            return marker.touch, ()

    Pipeline(stages=[TorchEstimator(config={"value": TouchesMarker()})]).save(path)
    with pytest.raises(CheckpointError, match=r"Set OrcaContext\.trust_saved_code = True"):
        Pipeline.load(path)
    with pytest.raises(CheckpointError, match=r"Set OrcaContext\.trust_saved_code = True"):
        TorchModel.load(SAMPLES / "torch-model")
    assert not marker.exists()

    monkeypatch.setattr("orca.OrcaContext.trust_saved_code", True)
    Pipeline.load(path)
    assert marker.exists()


def test_a_path_is_text_and_is_not_overwritten_unasked(spark, tmp_path, trusting):
    model, path = TorchModel.load(SAMPLES / "torch-model"), tmp_path / "my modèle 100%"
    model.save(path)
    with pytest.raises(CheckpointError, match=r"exists.*overwrite\(\)"):
        model.save(path)
    model.setPredictionCol("class").write().overwrite().save(path)
    loaded = TorchModel.load(path)
    assert (loaded.uid, loaded.getPredictionCol()) == (model.uid, "class")
    [weights] = torch.load(path / "weights.pt", weights_only=True)["models"]
    assert torch.equal(weights["weight"], loaded.getModel().weight)


def test_a_store_that_only_spark_knows(spark, tmp_path, trusting):
    settings = spark.sparkContext._jsc.hadoopConfiguration()
    settings.set("fs.viewfs.mounttable.models.link./shelf", tmp_path.as_uri())
    TorchModel.load(SAMPLES / "torch-model").save("viewfs://models/shelf/model")
    assert (tmp_path / "model" / "weights.pt").exists()
    assert TorchModel.load("viewfs://models/shelf/model").getEpochs() == 3
    with pytest.raises(CheckpointError, match=r"Cannot reach nowhere://a/b.*No FileSystem"):
        TorchModel.load("nowhere://a/b")


def with_metadata(**values):
    def change(folder):
        [file] = (folder / "metadata").glob("part-*")
        metadata = json.loads(file.read_text())
        file.write_text(json.dumps(metadata | {"orca": metadata["orca"] | values}))

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_metadata(format=3), "saved by a newer orca"),
        (with_metadata(python="3.4"), r"Load it with 3\.4"),
        (with_metadata(kind="KerasModel"), "not a TorchModel"),
        (lambda folder: (folder / "weights.pt").write_bytes(b"PK"), r"weights\.pt in .* damaged"),
        (lambda folder: (folder / "code.pkl").unlink(), r"Cannot read code\.pkl"),
        (lambda folder: shutil.rmtree(folder / "metadata"), "holds no saved stage"),
    ],
)
def test_what_cannot_be_loaded_says_why(spark, tmp_path, trusting, change, message):
    change(folder := shutil.copytree(SAMPLES / "torch-model", tmp_path / "model"))
    with pytest.raises(CheckpointError, match=message):
        TorchModel.load(folder)

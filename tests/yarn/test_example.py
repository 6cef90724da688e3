"""examples/yarn, as its page says to run it."""

import io
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

from tests.yarn.fetch import ROOT
from tests.yarn.programs import INSTALLED, SPARK_HOME

pytestmark = [pytest.mark.yarn, pytest.mark.timeout(900)]

LABEL = 'it\'s `echo no` $HOME "żółć" {{PWD}} <LOG_DIR>'
FOLDER = "/data/the example"


def packed_environment(folder):
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    with tarfile.open(folder / "environment.tar.gz", "w:gz") as archive:
        archive.add(python, "bin/python")
    return folder / "environment.tar.gz"


def test_the_submit_script_runs_the_pipeline(run, yarn, tmp_path):
    hdfs = yarn.hdfs
    writing = [sys.executable, ROOT / "examples/sample_tables.py", tmp_path, "--label", LABEL]
    subprocess.run(writing, check=True, timeout=120)
    for name in ("train.parquet", "test.parquet"):
        hdfs.write(f"{FOLDER}/{name}", (tmp_path / name).read_bytes())
    script = shutil.copytree(ROOT / "examples/yarn", tmp_path / "my job") / "submit.sh"
    conf = [word for pair in INSTALLED["conf"].items() for word in ("--conf", "=".join(pair))]
    places = [f"hdfs://{FOLDER}/{name}" for name in ("train.parquet", "test.parquet", "out")]

    program = run(
        *(script, "--environment", packed_environment(tmp_path), "--executor-cores", "1", *conf),
        *("--conf", "spark.yarn.maxAppAttempts=1", "--", *places, "--label", LABEL),
        SPARK_HOME=SPARK_HOME,
    )
    program.process.wait(800)
    assert program.outcomes == ["SUCCEEDED"], [
        program.output,
        *map(yarn.output, program.applications),
    ]
    program.ended(0)

    out = f"{FOLDER}/out"
    assert hdfs.listing(out).keys() == {"model.pt", "predictions", "training"}
    assert [*hdfs.listing(f"{out}/training")] == [program.applications[0]["id"]]
    parts = [name for name in hdfs.listing(f"{out}/predictions") if name.endswith(".parquet")]
    files = (io.BytesIO(hdfs.read(f"{out}/predictions/{name}")) for name in parts)
    predicted = pd.concat(map(pd.read_parquet, files))
    assert len(predicted) == len(pd.read_parquet(tmp_path / "test.parquet"))

    train = pd.read_parquet(tmp_path / "train.parquet").drop(columns=LABEL)
    scaled = ((predicted[train.columns] - train.mean()) / train.std(ddof=0)).to_numpy()
    [state] = torch.load(io.BytesIO(hdfs.read(f"{out}/model.pt")))["models"]
    first, first_bias, last, last_bias = (value.double().numpy() for value in state.values())
    logits = (np.maximum(scaled @ first.T + first_bias, 0) @ last.T + last_bias).ravel()
    np.testing.assert_allclose(predicted["prediction"], 1 / (1 + np.exp(-logits)), atol=1e-5)
    assert roc_auc_score(predicted[LABEL], predicted["prediction"]) > 0.97

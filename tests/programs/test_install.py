"""orca works when it is installed outside the checkout, with only the extras that a job needs."""

import contextlib
import json
import os
import shlex
import shutil
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.conformance.reference import assert_close
from tests.programs.conftest import ROOT, figures, run
from tests.serving import raw_table as raw

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

UV = Path(sys.executable).with_name("uv")
RUN = [str(ROOT / w) if "/" in w else w for w in shlex.split(os.environ.get("RUN", ""))]
NEWEST_PYTHON = os.environ.get("NEWEST_PYTHON", sys.executable)
DEMO = ROOT / "examples" / "digits.py"
CLUSTER = ("ray", "pyspark", "py4j")
PREDICT = """
import orca
rows = orca.load_predictor(sys.argv[1]).predict(json.loads(sys.argv[2]), output="probability")
print([row["prediction"] for row in rows])
"""
LOG = """
import sys, mlflow, orca.mlflow
mlflow.set_tracking_uri("sqlite:///runs.db")
mlflow.artifacts.download_artifacts(orca.mlflow.log_export(sys.argv[1]), dst_path=sys.argv[2])
"""
PREDICT_WITH_MLFLOW = """
import mlflow.pyfunc
model = mlflow.pyfunc.load_model(sys.argv[1])
print(model.predict(json.loads(sys.argv[2]), {"output": "probability"}).tolist())
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run("git", "clone", "--quiet", ROOT, folder / "clone")
    run(UV, "build", "--out-dir", folder, folder / "clone")  # an sdist, and a wheel from that
    shutil.rmtree(folder / "clone")
    [built] = folder.glob("*.whl")
    return built


@pytest.fixture(autouse=True)
def _frees_the_disk(tmp_path):
    """Deletes each environment, since it takes gigabytes and pytest keeps three runs' folders."""
    yield
    shutil.rmtree(tmp_path / "env", ignore_errors=True)


def install(folder, *requirements, python=sys.executable):
    """Installs orca in a new environment, and returns the names in its site-packages."""
    run(UV, "venv", "--python", python, folder / "env")
    run(UV, "pip", "install", "--python", folder / "env/bin/python", *requirements)
    return {path.name for path in folder.glob("env/lib/*/site-packages/*")}


def python(folder, *arguments):
    """Runs the Python of the folder's environment, and returns what it prints."""
    unset = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    env = {name: value for name, value in os.environ.items() if name not in unset}
    return run(*RUN, folder / "env/bin/python", *arguments, cwd=folder, env=env)


def accuracy(folder, script, *arguments):
    return figures(python(folder, shutil.copy(script, folder), *arguments))["accuracy"]


def assert_scores(folder, program, model):
    """Checks that the program prints the probabilities of the raw table's new rows."""
    rows = json.dumps([dict(zip(raw.FEATURES, row, strict=True)) for row in raw.NEW])
    printed = python(folder, "-c", f"import json, sys\n{program}", model, rows)
    assert_close([json.loads(printed)], [raw.probabilities()])


def export(folder, estimator, saved):
    estimator.load_checkpoint(ROOT / "tests/fixtures/stages-format-2" / saved)
    return estimator.export(folder / "export")


@pytest.fixture(scope="module")
def torch_export(tmp_path_factory):
    from orca.learn.pytorch import Estimator

    estimator = Estimator.from_torch(**raw.torch_creators(), config={"lr": raw.RATE})
    return export(tmp_path_factory.mktemp("torch"), estimator, "torch-model/weights.pt")


def test_a_server_with_only_the_onnx_extra(tmp_path, wheel, torch_export):
    assert not install(tmp_path, f"{wheel}[onnx]") & {*CLUSTER, "torch", "tensorflow"}
    assert_scores(tmp_path, PREDICT, torch_export)
    assert "can be used here to predict" in python(tmp_path, "-m", "orca", "doctor")


def test_a_server_with_only_the_keras_serving_extra(tmp_path, wheel):
    from orca.learn.tf2 import Estimator

    estimator = Estimator.from_keras(model_creator=raw.keras_model, config={"lr": raw.RATE})
    exported = export(tmp_path, estimator, "keras-model/weights.ckpt")
    assert not install(tmp_path, f"{wheel}[keras-serving]") & {*CLUSTER, "torch"}
    assert_scores(tmp_path, PREDICT, exported)


def test_an_mlflow_model_works_with_only_its_own_requirements(tmp_path, wheel, torch_export):
    install(tmp_path, f"{wheel}[mlflow]", "sqlalchemy", "alembic")
    python(tmp_path, "-c", LOG, torch_export, model := tmp_path / "model")
    shutil.rmtree(tmp_path / "env")
    with contextlib.chdir(model):  # MLflow installs them from there too.
        names = install(tmp_path, "--requirements", "requirements.txt")
    assert not names & {*CLUSTER, "torch", "tensorflow"}
    assert_scores(tmp_path, PREDICT_WITH_MLFLOW, model)


def test_from_a_wheel_with_the_newest_spark_and_no_tensorflow(tmp_path, wheel):
    names = install(tmp_path, f"{wheel}[torch,spark]", "scikit-learn", python=NEWEST_PYTHON)
    assert any(name.startswith("pyspark-4.") for name in names)
    assert not names & {"tensorflow", "raydp", "tests"}
    for package in ("orca", "learn", "ray_context"):
        assert list(tmp_path.glob(f"env/lib/*/site-packages/{package}/py.typed"))
    assert accuracy(tmp_path, DEMO, "--runtime", "spark") >= 95
    standalone = ["--cluster-mode", "standalone", "--num-nodes", "2"]
    assert accuracy(tmp_path, DEMO, "--runtime", "spark", *standalone) >= 95


def test_from_a_wheel_with_no_torch(tmp_path, wheel):
    assert "torch" not in install(tmp_path, f"{wheel}[tensorflow,spark]")
    assert accuracy(tmp_path, Path(__file__).with_name("keras_alone.py")) >= 95


def test_from_a_git_url_with_the_oldest_versions_through_raydp(tmp_path):
    required = map(Requirement, metadata.requires("orca-estimator"))
    extras = [{"extra": "torch"}, {"extra": "spark"}]
    used = [r for r in required if not r.marker or any(map(r.marker.evaluate, extras))]
    oldest = [f"{r.name}=={s.version}" for r in used for s in r.specifier if s.operator == ">="]
    assert len(oldest) > 10
    install(tmp_path, f"orca-estimator[torch,raydp] @ git+{ROOT.as_uri()}", "scikit-learn", *oldest)
    assert accuracy(tmp_path, DEMO, "--runtime", "ray") >= 95

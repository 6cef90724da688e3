"""The demo runs when orca is installed outside the checkout, with the oldest or newest versions."""

import os
import shlex
import shutil
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.programs.conftest import ROOT, figures, run

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

UV = Path(sys.executable).with_name("uv")
RUN = [str(ROOT / w) if "/" in w else w for w in shlex.split(os.environ.get("RUN", ""))]
NEWEST_PYTHON = os.environ.get("NEWEST_PYTHON", sys.executable)
DEMO = ROOT / "examples" / "digits.py"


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


def accuracy(folder, script, *arguments):
    unset = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    env = {name: value for name, value in os.environ.items() if name not in unset}
    command = [*RUN, folder / "env/bin/python", shutil.copy(script, folder), *arguments]
    return figures(run(*command, cwd=folder, env=env))["accuracy"]


def test_from_a_wheel_with_the_newest_spark_and_no_tensorflow(tmp_path, wheel):
    names = install(tmp_path, f"{wheel}[torch]", "scikit-learn", python=NEWEST_PYTHON)
    assert any(name.startswith("pyspark-4.") for name in names)
    assert not names & {"tensorflow", "raydp", "tests"}
    for package in ("orca", "learn", "ray_context"):
        assert list(tmp_path.glob(f"env/lib/*/site-packages/{package}/py.typed"))
    assert accuracy(tmp_path, DEMO, "--runtime", "spark") >= 95
    standalone = ["--cluster-mode", "standalone", "--num-nodes", "2"]
    assert accuracy(tmp_path, DEMO, "--runtime", "spark", *standalone) >= 95


def test_from_a_wheel_with_no_torch(tmp_path, wheel):
    assert "torch" not in install(tmp_path, f"{wheel}[tensorflow]")
    assert accuracy(tmp_path, Path(__file__).with_name("keras_alone.py")) >= 95


def test_from_a_git_url_with_the_oldest_versions_through_raydp(tmp_path):
    required = map(Requirement, metadata.requires("orca-estimator"))
    used = [r for r in required if not r.marker or r.marker.evaluate({"extra": "torch"})]
    oldest = [f"{r.name}=={s.version}" for r in used for s in r.specifier if s.operator == ">="]
    assert len(oldest) > 10
    install(tmp_path, f"orca-estimator[torch,raydp] @ git+{ROOT.as_uri()}", "scikit-learn", *oldest)
    assert accuracy(tmp_path, DEMO, "--runtime", "ray") >= 95

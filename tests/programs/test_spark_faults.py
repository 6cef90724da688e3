"""A Spark that the context starts keeps its ports and secrets private, and can be lost."""

import os
import sys

import pytest

from tests.programs.conftest import ROOT, run


@pytest.mark.slow
@pytest.mark.parametrize("program", ["local", "on_ray"])
def test_spark_starts_privately_and_comes_back_after_kills(program, tmp_path):
    if program == "on_ray":
        pytest.importorskip("raydp")
    (tmp_path / "spark-defaults.conf").write_text("spark.from.defaults kept")
    env = {**os.environ, "SPARK_CONF_DIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    env.pop("SPARK_LOCAL_IP", None)
    run(sys.executable, "-m", "tests.programs.spark_faults", program, cwd=tmp_path, env=env)

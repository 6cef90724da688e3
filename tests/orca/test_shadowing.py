import os
import subprocess
import sys
from pathlib import Path

import pytest

import orca


def run_python(script, folder):
    env = {**os.environ, "PYTHONPATH": str(Path(orca.__file__).parents[1])}
    command = [sys.executable, script]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("name", ["learn.py", "ray_context.py"])
def test_a_users_module_that_hides_ours_is_named(tmp_path, name):
    (tmp_path / name).write_text("import orca")
    assert f"{name} hides the package" in run_python(name, tmp_path).stderr

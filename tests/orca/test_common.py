import os
import subprocess
import sys
from pathlib import Path

import pytest

import orca
from orca import OrcaContext
from orca.errors import ContextError


@pytest.mark.parametrize(
    ("name", "default", "good", "bad"),
    [
        ("log_output", False, True, "yes"),
        ("pandas_read_backend", "spark", "pandas", "dask"),
        ("serialize_data_creator", False, True, 1),
        ("train_data_store", "DRAM", "DISK_4", "DISK_"),
        ("barrier_mode", True, False, None),
        ("_eager_mode", True, False, 0),
        ("_shard_size", None, 100, 0),
    ],
)
def test_settings_are_checked(name, default, good, bad):
    assert getattr(OrcaContext, name) == default
    try:
        setattr(OrcaContext, name, good)
        with pytest.raises(ContextError, match=f"OrcaContext.{name} must be"):
            setattr(OrcaContext, name, bad)
        assert getattr(OrcaContext, name) == good
    finally:
        setattr(OrcaContext, name, default)


def run_python(script, folder):
    env = {**os.environ, "PYTHONPATH": str(Path(orca.__file__).parents[1])}
    command = [sys.executable, script]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=60)


def test_importing_and_stopping_load_nothing_heavy(tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, orca\norca.stop_orca_context()\n"
        "print({'pyspark', 'ray', 'torch', 'tensorflow'} & set(sys.modules))"
    )
    assert run_python("job.py", tmp_path).stdout == "set()\n"

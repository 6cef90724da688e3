"""Packs small environments, moves the originals away, and runs what was packed."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from ray_context.environment import archives, python_archive
from ray_context.errors import ContextError

PACK = f"""
import sys
sys.path.append({str(Path(archives.__file__).parents[2])!r})
from ray_context.environment import editables, python_archive
for bundle in python_archive.bundle(), editables.bundle():
    print(bundle.name)
    if sys.argv[1:]:
        with open(bundle.kind + ".tar", "wb") as file:
            bundle.write(file)
"""


LIST_LOADED_FILES = """
import json, sqlite3, ssl, sys, by_path, installed
files = [getattr(module, "__file__", None) for module in list(sys.modules.values())]
files += [l.split(maxsplit=5)[-1].strip() for l in open("/proc/self/maps") if "python" in l]
print(json.dumps([sys.executable, sys.prefix, *filter(None, files)]))
"""


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def packages(prefix):
    return prefix / "lib" / f"python{sysconfig.get_python_version()}" / "site-packages"


def make_venv(folder, symlinks=True):
    prefix = folder / "my venv"
    venv.create(prefix, symlinks=symlinks)
    write(packages(prefix) / "installed.py")
    write(packages(prefix) / "pyspark" / "jars" / "large.jar")
    write(folder / "project" / "src" / "by_path" / "__init__.py")
    write(folder / "project" / "src" / "ssl.py", "raise SystemExit('the standard one comes first')")
    write(packages(prefix) / "project.pth", f"{folder}/project/src\n")
    write(prefix / "bin" / "tool", f"#!{prefix}/bin/python3\nimport sys; print(sys.prefix)\n")
    return prefix


def pack(prefix, *to_write):
    command = [prefix / "bin" / "python", "-c", PACK, *to_write]
    return subprocess.check_output(command, cwd=prefix.parent, text=True).split()


@pytest.mark.parametrize("symlinks", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_venv_runs_elsewhere_with_its_own_interpreter(tmp_path, symlinks):
    pack(make_venv(tmp_path / "driver", symlinks), "write")
    node = tmp_path / "a node"
    for kind in ("environment", "editable"):
        (node / kind).mkdir(parents=True)
        subprocess.run(["tar", "-xf", tmp_path / f"driver/{kind}.tar"], cwd=node / kind, check=True)
    (tmp_path / "driver").rename(tmp_path / "gone")

    env = {"PATH": os.defpath, "PYTHONPATH": str(node / "editable")}
    python = "./environment/bin/python"
    files = json.loads(
        subprocess.check_output([python, "-c", LIST_LOADED_FILES], cwd=node, env=env)
    )
    assert [name for name in files if not Path(name).is_relative_to(node)] == []
    assert not (packages(node / "environment") / "pyspark" / "jars").exists()
    tool = subprocess.check_output(
        [python, "-c", "import os; os.system('tool')"], cwd=node, env=env
    )
    assert tool.decode().strip() == str(node / "environment")


def test_the_name_of_an_archive_changes_only_with_its_own_contents(tmp_path):
    prefix = make_venv(tmp_path)
    environment, editable = pack(prefix)
    write(packages(prefix) / "__pycache__" / "installed.pyc")
    assert pack(prefix) == [environment, editable]
    write(tmp_path / "project" / "src" / "by_path" / "__init__.py", "edited = True")
    same, edited = pack(prefix)
    assert (same == environment, edited == editable) == (True, False)
    write(packages(prefix) / "another.py")
    other, same = pack(prefix)
    assert (other == environment, same == edited) == (False, True)


def test_a_bare_interpreter_has_nothing_to_ship(monkeypatch, tmp_path):
    for name in ("prefix", "base_prefix"):
        monkeypatch.setattr(sys, name, str(tmp_path))
    with pytest.raises(ContextError, match=r"neither a venv nor a conda.*penv_archive="):
        python_archive.bundle()

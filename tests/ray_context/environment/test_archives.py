"""Packs small environments, moves the originals away, and runs what comes out of the archives."""

import json
import os
import subprocess
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

import pytest

from ray_context.environment import archives, python_archive
from ray_context.environment.archives import Bundle, Link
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
LOOK = """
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


@pytest.mark.parametrize("symlinks", [True, False])
def test_a_venv_runs_elsewhere_with_its_own_interpreter(tmp_path, symlinks):
    pack(make_venv(tmp_path / "driver", symlinks), "write")
    node = tmp_path / "a node"
    for kind in ("environment", "editable"):
        (node / kind).mkdir(parents=True)
        subprocess.run(["tar", "-xf", tmp_path / f"driver/{kind}.tar"], cwd=node / kind, check=True)
    (tmp_path / "driver").rename(tmp_path / "gone")

    env = {"PATH": os.defpath, "PYTHONPATH": str(node / "editable")}
    python = "./environment/bin/python"
    files = json.loads(subprocess.check_output([python, "-c", LOOK], cwd=node, env=env))
    assert [name for name in files if not Path(name).is_relative_to(node)] == []
    assert not (packages(node / "environment") / "pyspark" / "jars").exists()
    tool = subprocess.check_output(
        [python, "-c", "import os; os.system('tool')"], cwd=node, env=env
    )
    assert tool.decode().strip() == str(node / "environment")


def test_a_name_changes_with_its_own_content_alone(tmp_path):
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


def test_links_are_kept_inside_followed_outside_and_never_loop(tmp_path):
    root, outside = tmp_path / "root", write(tmp_path / "outside" / "file").parent
    write(root / "folder" / "file")
    links = {"in": root / "folder", "out": outside, "broken": "nowhere", "up": tmp_path}
    for name, target in links.items():
        (root / name).symlink_to(target)
    (outside / "again").symlink_to(outside)
    assert archives.tree(root) == {
        "folder/file": root / "folder" / "file",
        "in": Link("folder"),
        "out/file": root / "out" / "file",
    }


def test_a_file_keeps_its_time_and_whether_it_runs(tmp_path):
    program, text = write(tmp_path / "in" / "program"), write(tmp_path / "in" / "text", "words")
    program.chmod(0o700)
    os.utime(text, (0, 1234))
    with (tmp_path / "out.tar").open("wb") as file:
        Bundle("kind", "title", archives.tree(tmp_path / "in")).write(file)
    with tarfile.open(tmp_path / "out.tar") as archive:
        assert {entry.name: entry.mode for entry in archive} == {"program": 0o755, "text": 0o644}
        assert archive.getmember("text").mtime == 1234


def test_a_bare_interpreter_has_nothing_to_ship(monkeypatch, tmp_path):
    for name in ("prefix", "base_prefix"):
        monkeypatch.setattr(sys, name, str(tmp_path))
    with pytest.raises(ContextError, match=r"neither a venv nor a conda.*penv_archive="):
        python_archive.bundle()

import zipfile

import pytest

from orca.errors import ContextError
from ray_context.environment import libraries


def test_libraries_are_laid_out_for_import(tmp_path):
    for name in ("one.py", "pkg/__init__.py", "pkg/__pycache__/x.pyc", "src/two.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    paths = libraries.parse([tmp_path / "one.py", tmp_path / "pkg", tmp_path / "src"])
    with zipfile.ZipFile(libraries.archive(paths, tmp_path)) as archive:
        assert sorted(archive.namelist()) == ["one.py", "pkg/", "pkg/__init__.py", "two.py"]


def test_in_a_container_a_library_must_have_come_with_the_command(monkeypatch, tmp_path):
    monkeypatch.setenv("SPARK_YARN_STAGING_DIR", "hdfs:///staging")
    (tmp_path / "shipped_module.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "shipped_archive.zip")
    assert libraries.parse("home/shipped_module.py,home/shipped_archive.zip") == ()
    with pytest.raises(ContextError, match=r"forgotten\.py.*--py-files"):
        libraries.parse("home/forgotten.py")

import os
import socket
import sys
from importlib import metadata

import pytest

from orca._doctor import command

VARIABLES = (
    *("SPARK_HOME", "SPARK_REMOTE", "SPARK_CONNECT_MODE_ENABLED", "PYSPARK_PYTHON"),
    *("HADOOP_CONF_DIR", "YARN_CONF_DIR", "RAY_TMPDIR", "TMPDIR", "TF_USE_LEGACY_KERAS"),
)


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")


@pytest.fixture
def doctor(capsys):
    """Runs the checks of some topics, and returns the exit status and the output."""
    return lambda *topics: (command.doctor(topics), capsys.readouterr().out)


@pytest.fixture
def program(tmp_path):
    """Writes an executable shell script, in a folder whose name needs quoting."""

    def write(name, body):
        path = tmp_path / "it's $HOME" / "bin" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o700)
        return path

    return write


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder that comes before the real packages on `sys.path`."""
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.setattr(sys, "path", [os.fspath(folder), *sys.path])
    return folder


@pytest.fixture
def installed(site, monkeypatch):
    """Changes the versions in the packages' metadata. None makes a package look missing."""
    find = metadata.Distribution.from_name

    def declare(**versions):
        for name, version in versions.items():
            if version:
                info = site / f"{name}-{version}.dist-info"
                info.mkdir()
                (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")

        def from_name(name):
            if versions.get(name, "present") is None:
                raise metadata.PackageNotFoundError(name)
            return find(name)

        monkeypatch.setattr(metadata.Distribution, "from_name", from_name)

    return declare

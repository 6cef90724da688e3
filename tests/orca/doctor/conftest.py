import os
import socket
import sys
from importlib import metadata

import pytest

from orca._cli import main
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
def doctor(monkeypatch, capsys):
    """Runs the command on some of its topics, and gives its status and what it printed."""
    checks = command._CHECKS

    def run(*topics):
        monkeypatch.setattr(command, "_CHECKS", {topic: checks[topic] for topic in topics})
        return main(["doctor"]), capsys.readouterr().out

    return run


@pytest.fixture
def program(tmp_path):
    def write(name, body):
        path = tmp_path / "it's $HOME" / "bin" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o700)
        return path

    return write


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder ahead of the real packages."""
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.setattr(sys, "path", [os.fspath(folder), *sys.path])
    return folder


@pytest.fixture
def installed(site, monkeypatch):
    """Changes the versions in the packages' metadata. None takes a package away."""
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

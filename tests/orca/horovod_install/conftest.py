import json
from importlib import metadata

import pytest


@pytest.fixture
def script(tmp_path):
    """Writes an executable shell script, in a folder whose name needs quoting."""
    folder = tmp_path / """it's a "tool" $HOME `x`"""
    folder.mkdir()

    def write(name, body):
        path = folder / name
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o700)
        return path

    return write


@pytest.fixture
def only_installed(tmp_path, monkeypatch):
    """Makes the given distributions the only ones whose metadata can be found."""
    discover = metadata.Distribution.discover

    def declare(built_for=None, **versions):
        site = tmp_path / "site"
        site.mkdir()
        for name, version in versions.items():
            info = site / f"{name}-{version}.dist-info"
            info.mkdir()
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        if built_for is not None:
            (site / "horovod").mkdir()
            (site / "horovod" / "metadata.json").write_text(json.dumps(built_for))
        monkeypatch.setattr(
            metadata.Distribution, "discover", lambda **query: discover(path=[str(site)], **query)
        )

    return declare

"""Tests that Spark's tasks give gcsfs the driver's key, although they do not have the key file."""

import io
import json
import pickle
from importlib import import_module

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from orca.data import storage
from orca.data._storage.task_access import TaskAccess
from orca.errors import DataError

FILE = storage.resolve("gs://bucket/a.csv")
KEY = {"type": "service_account", "client_email": "trainer@example.com", "private_key": "made up"}


class FakeGoogleStorage(MemoryFileSystem):
    """Answers every read with the token that it was given, as JSON."""

    protocol = "gs"
    cachable = False

    def _open(self, path, mode="rb", **arguments):
        return io.BytesIO(json.dumps(self.storage_options.get("token")).encode())


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    monkeypatch.setitem(import_module("fsspec.registry")._registry, "gs", FakeGoogleStorage)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    return tmp_path / "key.json"


@pytest.mark.parametrize(
    ("key", "configured", "expected"),
    [
        (KEY, None, KEY),
        (KEY, "google_default", KEY),
        (KEY, "anon", "anon"),
        ({"type": "external_account"}, None, None),
    ],
)
def test_a_task_gets_the_drivers_token(key_file, monkeypatch, key, configured, expected):
    key_file.write_text(json.dumps(key))
    with monkeypatch.context() as driver:
        driver.setitem(fsspec.config.conf, "gs", {"token": configured} if configured else {})
        sent = pickle.dumps(TaskAccess([FILE]))
    key_file.unlink()
    with pickle.loads(sent).activate(FILE):
        assert json.loads(storage.read(FILE)) == expected


def test_a_missing_key_file_is_an_error(key_file):
    with pytest.raises(DataError, match=r"GOOGLE_APPLICATION_CREDENTIALS.*key\.json"):
        TaskAccess([FILE])

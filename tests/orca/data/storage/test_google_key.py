"""Readers' tasks give gcsfs the driver's key, although they have neither its file nor its path."""

import json
import pickle
from importlib import import_module

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from orca.data import storage
from orca.data._storage.other import FsspecStore

KEY = {"type": "service_account", "client_email": "trainer@example.com", "private_key": "made up"}


class GoogleStandIn(MemoryFileSystem):
    protocol = "gs"
    cachable = False


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    monkeypatch.setitem(import_module("fsspec.registry")._registry, "gs", GoogleStandIn)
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
def test_the_token_that_a_task_gets(key_file, monkeypatch, key, configured, expected):
    key_file.write_text(json.dumps(key))
    with monkeypatch.context() as driver:
        driver.setitem(fsspec.config.conf, "gs", {"token": configured} if configured else {})
        sent = pickle.dumps(FsspecStore(storage.resolve("gs://bucket/a.csv")).factory_for_tasks())
    key_file.unlink()
    assert pickle.loads(sent)()._files.storage_options.get("token") == expected


def test_a_missing_key_file_is_an_error(key_file):
    with pytest.raises(OSError, match=r"GOOGLE_APPLICATION_CREDENTIALS.*key\.json"):
        FsspecStore(storage.resolve("gs://bucket/a.csv")).factory_for_tasks()

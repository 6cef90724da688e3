"""Tests that a failed read counts as damage only if the store says that the content is corrupt."""

import threading

import pytest

from learn.errors import CheckpointError, DamagedFileError
from orca.data import storage
from tests.orca.data.storage.object_store import Bucket, in_bucket
from tests.orca.data.storage.places import BUCKET


def read_error_type(path, match):
    with pytest.raises(CheckpointError, match=match) as caught:
        storage.read(path)
    return caught.type


def test_a_wrong_checksum_is_damage(mounted):
    storage.write("viewfs://test/mount/damaged/m.pt", b"as written")
    (mounted / "damaged/m.pt").write_bytes(b"as altered")
    assert read_error_type("viewfs://test/mount/damaged/m.pt", "Checksum") is DamagedFileError


def test_a_missing_file_is_not_damage(place):
    assert read_error_type(f"{place.url}/m.pt", "Cannot read") is CheckpointError


def test_a_refusal_is_not_damage(s3):
    storage.write(f"s3://{BUCKET}/refused/m.pt", b"whole")
    s3.denies = lambda environ: True
    assert read_error_type(f"s3://{BUCKET}/refused/m.pt", "ACCESS_DENIED") is CheckpointError


def test_a_timeout_is_not_damage(monkeypatch):
    storage.write(path := f"{in_bucket('silent').url}/m.pt", b"whole")
    released = threading.Event()
    monkeypatch.setattr(Bucket, "_open", lambda *_, **__: released.wait())
    monkeypatch.setenv("ORCA_STORAGE_TIMEOUT", "0.5")
    try:
        assert read_error_type(path, "no answer in") is CheckpointError
    finally:
        released.set()

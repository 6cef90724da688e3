"""Tests how paths are parsed, and what is particular to the local disk."""

import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

from orca.data import file, storage
from orca.errors import ArgumentError, CheckpointError, DataError


def test_every_spelling_of_a_local_path_is_the_same_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    target = tmp_path / (name := "new folder %41/m?#.pt")
    starts = ("file://", "FILE:", "file://localhost")
    for number, path in enumerate((target, name, f"~/{name}", *(f"{s}{target}" for s in starts))):
        storage.write(path, bytes([number]))
        assert target.read_bytes() == storage.read(path) == bytes([number])


def test_a_link_is_followed_and_permissions_are_kept(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o640)
    link.symlink_to(real)
    storage.write(link, b"new")
    assert (link.is_symlink(), real.read_bytes(), real.stat().st_mode & 0o777) == (
        True,
        b"new",
        0o640,
    )


def test_unwritable_paths_are_reported(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    for path in (tmp_path / "folder", tmp_path / "file" / "m.pt"):
        with pytest.raises(CheckpointError, match="Cannot write"):
            storage.write(path, b"")
    with pytest.raises(CheckpointError, match="Cannot write in"):
        storage.check_writable(tmp_path / "file")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "folder"]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("", "non-empty"),
        (None, "non-empty"),
        (b"m.pt", "non-empty"),
        ("m\0.pt", "non-empty"),
        ("file://models/m.pt", "three slashes"),
        (Path("hdfs://namenode/m.pt"), "dropped a slash"),
        (" s3://bucket/m.pt", "neither a local path nor a single address"),
    ],
)
def test_invalid_paths_are_refused(path, message):
    with pytest.raises(ArgumentError, match=message):
        storage.resolve(path)


def test_ctrl_c_during_the_renames_lets_them_finish(tmp_path, monkeypatch):
    replace, moved = os.replace, []

    def interrupted(*names):
        replace(*names)
        moved.append(names)
        if len(moved) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    storage.write_all({tmp_path / name: b"old" for name in "ab"})
    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        storage.write_all({tmp_path / name: b"new" for name in "ab"})
    assert {f.name: f.read_bytes() for f in tmp_path.iterdir()} == {"a": b"new", "b": b"new"}


def test_removing_a_link_keeps_its_target(tmp_path):
    storage.write(tmp_path / "real/m.pt", b"kept")
    (tmp_path / "link").symlink_to(tmp_path / "real")
    storage.remove(tmp_path / "link")
    assert [path.name for path in tmp_path.rglob("*")] == ["real", "m.pt"]


def test_the_file_helpers_report_bad_input(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    with pytest.raises(DataError, match="pickled objects"):
        file.load_numpy(tmp_path / "objects.npy")
    with pytest.raises(DataError, match="not UTF-8"):
        file.open_text(tmp_path / "objects.npy")
    with pytest.raises(ArgumentError, match="order of the arguments"):
        file.put_local_file_to_remote("memory://m.pt", tmp_path / "m.pt")
    for get in (file.get_remote_file_to_local, file.get_remote_dir_to_local):
        with pytest.raises(CheckpointError, match="memory://missing"):
            get("memory://missing", tmp_path / "new/m.pt")
    assert os.listdir(tmp_path) == ["objects.npy"]


def test_a_folder_is_listed_although_a_name_is_not_utf_8(tmp_path):
    (path := tmp_path / os.fsdecode(b"caf\xe9.csv")).write_bytes(b"1")
    assert file.listdir(tmp_path) == [str(path)]
    assert storage.read(path) == b"1"

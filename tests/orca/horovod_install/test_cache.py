import os
from pathlib import Path

import pytest

from orca._horovod_install.cache import CacheEntry, default_cache_dir
from orca._horovod_install.errors import InstallError
from tests.orca.horovod_install.test_target import TARGET


def test_the_default_folder_follows_xdg(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/somewhere")
    assert default_cache_dir() == Path("/somewhere/orca/horovod")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert default_cache_dir() == Path.home() / ".cache/orca/horovod"


def test_a_wheel_is_stored_whole_or_not_at_all(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    wheel = tmp_path / "example.whl"
    wheel.write_bytes(b"whole")
    entry = CacheEntry(tmp_path / "cache", TARGET)
    with entry.locked(print):
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(os, "fsync", full_disk)
            entry.store(wheel)
        assert entry.wheel() is None
        entry.store(wheel)
    assert CacheEntry(tmp_path / "cache", TARGET).wheel().read_bytes() == b"whole"


def test_a_second_command_says_that_it_waits_and_gives_up_in_time(tmp_path):
    messages = []
    with (
        CacheEntry(tmp_path, TARGET).locked(print),
        pytest.raises(InstallError, match="--cache-dir"),
        CacheEntry(tmp_path, TARGET).locked(messages.append, timeout=0.1),
    ):
        pass
    assert messages[0].startswith("Waiting for another")

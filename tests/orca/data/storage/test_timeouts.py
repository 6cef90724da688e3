"""Tests that a store which does not answer can hold up neither a call nor the process's exit."""

import signal
import subprocess
import sys
import threading

import pytest

from orca.data import storage
from orca.data._storage.timeouts import call_with_timeout
from orca.errors import ArgumentError
from tests.orca.data.storage.object_store import Bucket, in_bucket

READS_FROM_A_STUCK_STORE = """
import os, threading, fsspec
from orca.data import file
from orca.errors import CheckpointError

class Stuck(fsspec.AbstractFileSystem):
    def info(self, path):
        threading.Event().wait()

fsspec.register_implementation("stuck", Stuck)
os.environ["ORCA_STORAGE_TIMEOUT"] = "0.5"
try:
    file.exists("stuck://m.pt")
except CheckpointError as error:
    print(error)
"""


def test_a_call_is_waited_for_while_it_makes_progress():
    done, counts = threading.Event(), []

    def progress():
        counts.append(len(counts))
        if len(counts) == 5:
            done.set()
        return counts[-1]

    assert call_with_timeout(done.wait, 0.01, progress) is True
    assert len(counts) >= 5


def test_a_call_times_out_when_its_progress_stops():
    done, counts = threading.Event(), [0, 1, 2, 2]
    with pytest.raises(TimeoutError):
        call_with_timeout(done.wait, 0.01, lambda: counts.pop(0))
    done.set()
    assert not counts


def test_calls_reuse_a_thread_and_so_its_connection_to_the_jvm():
    threads = [call_with_timeout(threading.current_thread, 30) for _ in range(20)]
    assert len(set(threads)) < 5  # A call that timed out in an earlier test may end meanwhile.
    assert all(thread.daemon for thread in threads)


def test_a_stuck_call_does_not_hold_up_the_next():
    released = threading.Event()
    with pytest.raises(TimeoutError):
        call_with_timeout(released.wait, 0.01)
    assert call_with_timeout(lambda: 7, 30) == 7
    released.set()


def test_an_invalid_timeout_is_reported(monkeypatch):
    monkeypatch.setenv("ORCA_STORAGE_TIMEOUT", "never")
    with pytest.raises(ArgumentError, match="ORCA_STORAGE_TIMEOUT must be"):
        storage.read("memory://m.pt")


def test_ctrl_c_ends_the_wait_for_a_stuck_store(monkeypatch):
    released, returned = threading.Event(), threading.Event()

    def stuck(*args, **kwargs):
        released.wait(0.5)  # A signal that comes just before a wait begins does not end it.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        released.wait(30)
        returned.set()

    monkeypatch.setattr(Bucket, "_open", stuck)
    with pytest.raises(KeyboardInterrupt):
        storage.read(f"{in_bucket('interrupted').url}/m.pt")
    assert not returned.is_set()
    released.set()


def test_a_stuck_store_does_not_keep_the_process_from_exiting():
    command = [sys.executable, "-c", READS_FROM_A_STUCK_STORE]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "no answer in 0.5 s" in result.stdout

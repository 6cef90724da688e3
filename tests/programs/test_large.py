"""Trains on more rows than the object store can hold."""

import os
import subprocess
import sys

import pytest

from tests.programs.conftest import ROOT, run

pytestmark = pytest.mark.slow
PROGRAM = [sys.executable, "-m", "tests.programs.large_fit"]


@pytest.mark.parametrize("runtime", ["spark", "ray"])
def test_one_partition_of_three_times_the_store_is_streamed(tmp_path, runtime):
    run(*PROGRAM, runtime, tmp_path, cwd=ROOT)


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
def test_a_full_disk_is_named_with_the_setting(tmp_path):
    mounted = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=60m disk "$0" && exec "$@"',
    ]
    command = [*mounted, tmp_path, *PROGRAM, "spark", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert done.returncode == 1
    (error,) = (line for line in done.stderr.splitlines() if "errors.StoreFullError: " in line)
    assert f"so is the disk of {tmp_path}" in error
    assert "object-spilling-directory" in error

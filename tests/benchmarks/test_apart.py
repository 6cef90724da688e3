import os
import subprocess
import time

import psutil
import pytest

from benchmarks.apart import apart


def leave_a_process():
    return subprocess.Popen(["sleep", "60"], process_group=0).pid


def test_it_answers_from_another_process_and_ends_what_that_left():
    assert apart(os.getpid) != os.getpid()
    pid = apart(leave_a_process)
    with pytest.raises(psutil.NoSuchProcess):
        if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            raise psutil.NoSuchProcess(pid)


def test_a_failure_comes_with_its_output_and_a_hang_is_ended():
    with pytest.raises(RuntimeError, match=r"(?s)status 1.*invalid literal"):
        apart(int, "x")
    with pytest.raises(RuntimeError, match=r"did not end in 0\.5 s"):
        apart(time.sleep, 60, seconds=0.5)

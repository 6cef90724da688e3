"""Kills the processes whose environment has a given variable, which is called their mark.

Run as a script, it first waits for the driver to exit. Ray's agents outlive a killed driver by a
minute and are orphans by then, so they cannot be found as its children. A variable can be found,
because every descendant inherits it.
"""

import contextlib
import os
import shutil
import sys
import time

import psutil

_POLL_SECONDS = 0.2
_KILL_SECONDS = 10.0


def kill_marked(mark: str) -> None:
    deadline = time.monotonic() + _KILL_SECONDS
    # Repeat until none is left, because one of them may have been starting another.
    while (processes := _find_marked(mark)) and time.monotonic() < deadline:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


def _find_marked(mark: str) -> list[psutil.Process]:
    processes = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if mark in process.environ():
                processes.append(process)
    return processes


def _watch(driver: int, mark: str, folder: str) -> None:
    # This polls, because the driver's forked children would keep a pipe open.
    while os.getppid() == driver:
        time.sleep(_POLL_SECONDS)
    kill_marked(mark)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), sys.argv[2], sys.argv[3])

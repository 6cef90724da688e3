"""Ends the processes that carry a mark. As a script: once the driver that started them is gone.

Ray's agents outlive a killed driver by a minute, and by then have no parent to be found through.
So they are found by a variable in their environment, which every descendant inherits.
"""

import contextlib
import os
import shutil
import sys
import time

import psutil

_POLL_SECONDS = 0.2
_END_SECONDS = 10.0


def end_marked(mark: str) -> None:
    deadline = time.monotonic() + _END_SECONDS
    # Again until none is left: one may have been starting another.
    while (found := _marked(mark)) and time.monotonic() < deadline:
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


def _marked(mark: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if mark in process.environ():
                found.append(process)
    return found


def _watch(driver: int, mark: str, folder: str) -> None:
    # Polled, because a pipe would be held open by the driver's forked children.
    while os.getppid() == driver:
        time.sleep(_POLL_SECONDS)
    end_marked(mark)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), sys.argv[2], sys.argv[3])

"""Runs a Ray node for as long as its executor and its head live, then removes all trace of it.

Arguments: the executor's process id, the head's address, two folders to remove, `ray start` flags.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from ray_context.runtime import watchdog

_POLL_SECONDS = 0.5
_TAIL_LINES = 20


def supervise(executor: psutil.Process, head: str, flags: list[str]) -> bool:
    """Whether the node ended by itself."""
    mark, ending = f"ORCA_NODE_{uuid.uuid4().hex}", threading.Event()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: ending.set())
    threading.Thread(target=_watch_head, args=(head, ending), daemon=True).start()
    # Without SPT_NOENV, Ray writes its process titles over the environment, mark included.
    node = subprocess.Popen(
        [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *flags],
        env={**os.environ, mark: "1", "SPT_NOENV": "1"},
    )
    try:
        while node.poll() is None and _is_alive(executor) and not ending.wait(_POLL_SECONDS):
            pass
        return node.returncode is not None
    finally:
        watchdog.end_marked(mark)


def _report(executor: int, folder: Path) -> None:
    """Copies the node's last words to the executor's log, since its own are about to go."""
    with suppress(OSError), open(f"/proc/{executor}/fd/2", "a") as log:
        lines = (folder / "start.log").read_text(errors="replace").splitlines()[-_TAIL_LINES:]
        print("orca: This executor's Ray node has ended. It printed:", *lines, sep="\n", file=log)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _watch_head(head: str, ending: threading.Event) -> None:
    """Ray itself takes a minute to give up on its head, and a joined Spark outlives that head."""
    host, _, port = head.rpartition(":")
    while not ending.wait(2 * _POLL_SECONDS):
        try:
            with socket.create_connection((host.strip("[]"), int(port)), 60) as link:
                while link.recv(1024):  # until the head hangs up, so that it is seldom called
                    pass
        except ConnectionRefusedError:
            ending.set()
        except OSError:
            pass  # The network may come back. If not, the raylet exits.


if __name__ == "__main__":
    jvm, address, temporary, spill, *given = sys.argv[1:]
    try:
        if supervise(psutil.Process(int(jvm)), address, given):
            _report(int(jvm), Path(temporary))
    finally:
        for folder in (spill, temporary):
            shutil.rmtree(folder, ignore_errors=True)

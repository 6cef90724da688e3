"""Runs a Ray node while its executor and its head are alive, and then removes its files.

`node.start` runs this as a script. Its arguments are the executor's process id, the head's address,
two folders to remove at the end, and the flags of `ray start`.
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
    """Runs the node until it or its executor or head ends. Returns whether the node was first."""
    mark, stop = f"ORCA_NODE_{uuid.uuid4().hex}", threading.Event()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    threading.Thread(target=_watch_head, args=(head, stop), daemon=True).start()
    # Without SPT_NOENV, Ray's process titles would overwrite the environment and the mark.
    node = subprocess.Popen(
        [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *flags],
        env={**os.environ, mark: "1", "SPT_NOENV": "1"},
    )
    try:
        while node.poll() is None and _is_alive(executor) and not stop.wait(_POLL_SECONDS):
            pass
        return node.returncode is not None
    finally:
        watchdog.kill_marked(mark)


def _copy_log_tail(executor: int, folder: Path) -> None:
    """Copies the end of the node's log, which is about to be removed, to the executor's log."""
    with suppress(OSError), open(f"/proc/{executor}/fd/2", "a") as log:
        lines = (folder / "start.log").read_text(errors="replace").splitlines()[-_TAIL_LINES:]
        print("orca: This executor's Ray node has ended. It printed:", *lines, sep="\n", file=log)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _watch_head(head: str, stop: threading.Event) -> None:
    """Sets `stop` once the head refuses connections.

    Ray itself takes a minute to give up on its head. The executor's end cannot be relied on either,
    because a Spark that the user started outlives the head.
    """
    host, _, port = head.rpartition(":")
    while not stop.wait(2 * _POLL_SECONDS):
        try:
            with socket.create_connection((host.strip("[]"), int(port)), 60) as connection:
                while connection.recv(1024):  # stays connected until the head closes the socket
                    pass
        except ConnectionRefusedError:
            stop.set()
        except OSError:
            pass  # The network may come back. If not, the raylet exits.


if __name__ == "__main__":
    jvm, address, temporary, spill, *ray_flags = sys.argv[1:]
    try:
        if supervise(psutil.Process(int(jvm)), address, ray_flags):
            _copy_log_tail(int(jvm), Path(temporary))
    finally:
        for folder in (spill, temporary):
            shutil.rmtree(folder, ignore_errors=True)

"""Tests the installed Horovod with an all-reduce between two processes on loopback."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from orca._horovod_install.errors import InstallError
from orca._horovod_install.processes import POLL_SECONDS, child_process, error_with_log
from ray_context.errors import ContextError
from ray_context.horovod.rendezvous import rank_variables, running_server

_SIZE = 2
_LOOPBACK = "127.0.0.1"
_RANK_SCRIPT = Path(__file__).with_name("self_test_rank.py")
_REMEDY = "Run `orca install-horovod --force` to build Horovod again."


def run_self_test(framework: str, log: Path, timeout: int = 240) -> None:
    with ExitStack() as stack:
        try:
            port = stack.enter_context(running_server(_LOOPBACK))
        except ContextError as error:
            raise InstallError(
                f"Horovod cannot be imported ({error.__cause__}). {_REMEDY}"
            ) from error
        # -P keeps the files beside the script, such as pip.py, from shadowing other modules.
        command = [sys.executable, "-P", str(_RANK_SCRIPT), framework, str(timeout)]
        ranks = [
            stack.enter_context(child_process(command, log, _environment(rank, port, timeout)))
            for rank in range(_SIZE)
        ]
        problem = _wait(ranks, timeout)
    if problem:
        raise error_with_log(f"The self-test for {framework} failed: {problem}", log, _REMEDY)


def _wait(ranks: Sequence[subprocess.Popen[bytes]], timeout: float) -> str | None:
    """Returns None on success, or the first problem at once, since the other rank would hang."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        statuses = [process.poll() for process in ranks]
        for rank, status in enumerate(statuses):
            if status:
                return f"rank {rank} exited with status {status}"
        if None not in statuses:
            return None
        time.sleep(POLL_SECONDS)
    return f"it did not finish in {timeout} s"


def _environment(rank: int, port: int, timeout: int) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("HOROVOD_")}
    return env | {
        **rank_variables(["localhost"] * _SIZE, rank, _LOOPBACK, port),
        "HOROVOD_GLOO_IFACE": "lo",
        # One rank may take much longer than the other to import its framework.
        "HOROVOD_GLOO_TIMEOUT_SECONDS": str(timeout),
        "CUDA_VISIBLE_DEVICES": "",
    }

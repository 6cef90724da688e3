"""Functions with which a Spark or Ray task finds out about the process and host it runs on.

This module is pickled by value and uses only the standard library, so that it works on a node where
orca is not installed.
"""

import contextlib
import os
import platform
import shutil
import socket
import subprocess
import sys
import zipimport
from collections.abc import Callable, Collection, Sequence
from importlib import metadata, util
from pathlib import Path
from time import sleep
from typing import Any


def executor() -> tuple[str, int] | None:
    """Returns the id and the pid of the Spark executor that this process descends from, if any."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid > 0:
            arguments = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
            if b"--executor-id" in arguments:
                return arguments[arguments.index(b"--executor-id") + 1].decode(), pid
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return None


def clear_zip_importers() -> None:
    """Drops the cached importers of zip files, so that this process's next task starts faster.

    Spark invalidates Python's import caches before each task. On Python 3.11, each cached importer
    of a zip file then reads the file's directory again, and pyspark's own zip file has dozens.
    """
    for path, importer in list(sys.path_importer_cache.items()):
        if isinstance(importer, zipimport.zipimporter):
            sys.path_importer_cache.pop(path, None)


def run_if_wanted(task: Callable[[], Any], wanted: Collection[str], pause: float, _: int) -> Any:
    """Returns this executor's id and the result of `task` if it is wanted, and else two Nones.

    The pause keeps this task slot busy, so that Spark gives the other tasks to other executors.
    """
    name = (executor() or ("", 0))[0]
    sleep(pause)
    return (name, task()) if name in wanted else (None, None)


def address_toward(host: str) -> str:
    """Returns this machine's address on its route to `host`, whatever its name resolves to."""
    family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as udp:
        udp.connect(target)  # sends nothing
        return udp.getsockname()[0]


def is_own_address(ip: str) -> bool:
    try:
        return address_toward(ip) == ip
    except OSError:
        return False


def versions(packages: dict[str, Sequence[str]]) -> dict[str, str]:
    """Returns the version of Python and of each module in `packages` that can be imported.

    `packages` lists the distributions that may provide each module. The first one that is installed
    gives the version, and without any the version is "".
    """
    result = {"Python": platform.python_version()}
    for module, distributions in packages.items():
        if util.find_spec(module) is not None:
            result[module] = ""
            for distribution in reversed(distributions):
                with contextlib.suppress(metadata.PackageNotFoundError):
                    result[module] = metadata.version(distribution)
    return result


def gpus() -> dict[str, str]:
    """Returns the UUID of each NVIDIA GPU that this process can reach, by its local index."""
    command = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
    try:
        run = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return {}
    return dict(line.split(", ", 1) for line in run.stdout.splitlines() if ", " in line)


def describe_host(packages: dict[str, Sequence[str]], driver: str) -> dict[str, Any]:
    """Returns what the driver needs to know before it starts a Ray node on this host."""
    has_shared_memory = os.path.isdir("/dev/shm")
    return {
        "ip": address_toward(driver),
        "free_shared_memory": shutil.disk_usage("/dev/shm").free if has_shared_memory else 0,
        "versions": versions(packages),
        "gpus": gpus(),
        "visible_gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
    }

"""What a task can find out about where it runs.

It is pickled by value and uses the standard library alone, so it works where orca is missing.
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
    """The id and the process id of the Spark executor that this process descends from."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid > 0:
            words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
            if b"--executor-id" in words:
                return words[words.index(b"--executor-id") + 1].decode(), pid
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return None


def clear_zip_importers() -> None:
    """Spares this process's next task most of the cost of starting.

    Spark invalidates Python's import caches before each task. On Python 3.11, every cached importer
    of a zip file, and pyspark's own has dozens, then reads the file's directory again.
    """
    for path, importer in list(sys.path_importer_cache.items()):
        if isinstance(importer, zipimport.zipimporter):
            sys.path_importer_cache.pop(path, None)


def visit(task: Callable[[], Any], wanted: Collection[str], pause: float, _: int) -> Any:
    """Runs `task` if this executor is wanted. The pause keeps it from taking its peers' turns."""
    name = (executor() or ("", 0))[0]
    sleep(pause)
    return (name, task()) if name in wanted else (None, None)


def address_toward(host: str) -> str:
    """This machine's address on its route to `host`, whatever its own name resolves to."""
    family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as link:
        link.connect(target)  # sends nothing
        return link.getsockname()[0]


def is_own_address(ip: str) -> bool:
    try:
        return address_toward(ip) == ip
    except OSError:
        return False


def versions(packages: dict[str, Sequence[str]]) -> dict[str, str]:
    """Of Python, and of each module that is there, by the first of its distributions that is."""
    found = {"Python": platform.python_version()}
    for module, distributions in packages.items():
        if util.find_spec(module) is not None:
            found[module] = ""
            for distribution in reversed(distributions):
                with contextlib.suppress(metadata.PackageNotFoundError):
                    found[module] = metadata.version(distribution)
    return found


def gpus() -> dict[str, str]:
    """The UUID of each NVIDIA GPU that this process can reach, by its index here."""
    command = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return {}
    return dict(line.split(", ", 1) for line in listed.stdout.splitlines() if ", " in line)


def survey(packages: dict[str, Sequence[str]], driver: str) -> dict[str, Any]:
    return {
        "ip": address_toward(driver),
        "shared": shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0,
        "versions": versions(packages),
        "gpus": gpus(),
        "visible_gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
    }

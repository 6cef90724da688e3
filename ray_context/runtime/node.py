"""Starts a Ray node from a Spark task. The task then returns, which frees its slot."""

from __future__ import annotations

import os
import site
import socket
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray_context import background
from ray_context.runtime import processes
from ray_context.spark import probe

EXECUTOR_LABEL = "orca-executor"  # the Ray node label that holds the id of the node's executor
_STARTED_MESSAGE = "Ray runtime started"
_CONNECT_SECONDS = 15.0
_TAIL_LINES = 15


@dataclass(frozen=True, kw_only=True)
class NodeSpec:
    """What the driver sends to each executor to start a node there."""

    cluster: str  # a random name for this Ray cluster
    address: str  # of the head
    flags: dict[str, Any]  # of `ray start`, without the dashes
    store_on_disk: bool
    env: dict[str, str] = field(repr=False)  # includes Ray's authentication token
    seconds: float  # how long `ray start` may take
    # The GPUs of each executor. Ray would otherwise take all of the host's, even another job's.
    gpus: dict[str, tuple[str, ...]] = field(default_factory=dict)


def start(spec: NodeSpec) -> str | None:
    """Starts this executor's node, unless it has one. Returns the reason if that fails."""
    executor, jvm = probe.executor() or ("", 0)
    host, _, port = spec.address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        return (
            f"It cannot reach the driver at {spec.address} ({error}). Ray needs every TCP port "
            "open between the driver and the executors, both ways."
        )
    folder = Path(processes.short_temp_folder(), f"orca-{spec.cluster}-{executor}")
    try:
        folder.mkdir(0o700)
    except FileExistsError:
        return None
    user_flags = dict(spec.flags)
    local_dir = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0]
    disk = user_flags.pop("object-spilling-directory", None) or local_dir or folder
    spill = Path(disk, folder.name).absolute()
    spill.mkdir(0o700, parents=True, exist_ok=True)
    (spill / "spill").mkdir(exist_ok=True)
    # Ray makes its folders accessible to all users, so it gets one inside each private folder.
    temp = (
        processes.private_folder(Path(user_flags.pop("temp-dir")))
        if "temp-dir" in user_flags
        else folder
    )
    flags = {
        "address": spec.address,
        "labels": f"{EXECUTOR_LABEL}={executor}",
        "temp-dir": temp / "ray",
        "object-spilling-directory": spill / "spill",
        "plasma-directory": spec.store_on_disk and spill,
        # 0 picks free ports, because several nodes, also other users', may share this machine.
        **dict.fromkeys(("min-worker-port", "max-worker-port", "dashboard-agent-listen-port"), 0),
        **({"num-gpus": len(spec.gpus[executor])} if executor in spec.gpus else {}),
        **user_flags,
    }
    command = [sys.executable, "-m", "ray_context.runtime.supervisor", str(jvm), spec.address]
    command += [str(folder), str(spill), *_as_arguments(flags)]
    with (folder / "start.log").open("ab") as sink, (folder / "start.log").open("rb") as log:
        supervisor = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=sink,
            stderr=sink,
            env=_environment(spec, executor),
            start_new_session=True,  # to clean up even if the executor's process group is killed
        )
        background.submit(supervisor.wait)  # sets returncode, and leaves no zombie
        deadline, output = time.monotonic() + spec.seconds, ""
        while supervisor.returncode is None and time.monotonic() < deadline:
            if _STARTED_MESSAGE in (output := output + log.read().decode(errors="replace")):
                return None
            time.sleep(0.1)
        supervisor.terminate()
        lines = (output + log.read().decode(errors="replace")).splitlines()
        return "\n".join(["`ray start` failed or hung. It printed:", *lines[-_TAIL_LINES:]])


def _as_arguments(flags: dict[str, Any]) -> list[str]:
    """Formats flags for a command line. None or True gives a bare flag, and False gives none."""
    return [
        f"--{name}" if value is None or value is True else f"--{name}={value}"
        for name, value in flags.items()
        if value is not False
    ]


def _environment(spec: NodeSpec, executor: str) -> dict[str, str]:
    # Drop the marks of a driver on this machine, whose watchdog would kill the supervisor.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(processes.MARK_PREFIX)}
    if executor in spec.gpus:
        inherited["CUDA_VISIBLE_DEVICES"] = ",".join(spec.gpus[executor])
    # Ray's workers must be able to import what Spark's can: --py-files, and Spark's pyspark.zip.
    python_path = [
        os.path.abspath(entry) for entry in sys.path if not _is_default_path_entry(entry)
    ]
    return {
        **inherited,
        "PYTHONPATH": os.pathsep.join(python_path),
        "PYTHONUNBUFFERED": "1",
        **spec.env,
    }


def _is_default_path_entry(entry: str) -> bool:
    is_standard = entry.startswith(os.path.dirname(os.__file__)) and "-packages" not in entry
    sites = (*site.getsitepackages(), site.getusersitepackages())
    return is_standard or entry in sites or entry.endswith(".__path_hook__")

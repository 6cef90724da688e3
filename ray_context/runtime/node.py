"""Starts a Ray node from a Spark task. The task returns, so its slot is free again."""

from __future__ import annotations

import os
import site
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray_context.runtime import processes as launch
from ray_context.spark import probe

EXECUTOR_LABEL = "orca-executor"
_STARTED = "Ray runtime started"
_CONNECT_SECONDS = 15.0
_TAIL_LINES = 15


@dataclass(frozen=True, kw_only=True)
class NodeSpec:
    cluster: str  # a name of this run of Ray
    address: str
    flags: dict[str, Any]  # of `ray start`, without the dashes
    store_on_disk: bool
    env: dict[str, str] = field(repr=False)  # has the token
    seconds: float
    # By executor. Ray would otherwise take every GPU of the machine, also other applications'.
    gpus: dict[str, tuple[str, ...]] = field(default_factory=dict)


def start(spec: NodeSpec) -> str | None:
    """Starts this executor's node unless it has one. Gives the reason if that fails."""
    executor, jvm = probe.executor() or ("", 0)
    host, _, port = spec.address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        return (
            f"It cannot reach the driver at {spec.address} ({error}). Ray needs every TCP port "
            "open between the driver and the executors, both ways."
        )
    folder = Path(launch.short_temp_folder(), f"orca-{spec.cluster}-{executor}")
    try:
        folder.mkdir(0o700)
    except FileExistsError:
        return None
    given = dict(spec.flags)
    local_dir = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0]
    disk = given.pop("object-spilling-directory", None) or local_dir or folder
    spill = Path(disk, folder.name).absolute()
    spill.mkdir(0o700, parents=True, exist_ok=True)
    (spill / "spill").mkdir(exist_ok=True)
    # Ray opens each folder that it is given to all users, so it gets one inside each private one.
    temp = launch.private_folder(Path(given.pop("temp-dir"))) if "temp-dir" in given else folder
    flags = {
        "address": spec.address,
        "labels": f"{EXECUTOR_LABEL}={executor}",
        "temp-dir": temp / "ray",
        "object-spilling-directory": spill / "spill",
        "plasma-directory": spec.store_on_disk and spill,
        # Free ones: several nodes, also of other users, may share this machine.
        **dict.fromkeys(("min-worker-port", "max-worker-port", "dashboard-agent-listen-port"), 0),
        **({"num-gpus": len(spec.gpus[executor])} if executor in spec.gpus else {}),
        **given,
    }
    command = [sys.executable, "-m", "ray_context.runtime.supervisor", str(jvm), spec.address]
    command += [str(folder), str(spill), *as_arguments(flags)]
    with (folder / "start.log").open("ab") as sink, (folder / "start.log").open("rb") as log:
        supervisor = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=sink,
            stderr=sink,
            env=_environment(spec, executor),
            start_new_session=True,  # so that it outlives a kill of the executor's group, to tidy
        )
        threading.Thread(target=supervisor.wait, daemon=True).start()
        deadline, output = time.monotonic() + spec.seconds, ""
        while supervisor.returncode is None and time.monotonic() < deadline:
            if _STARTED in (output := output + log.read().decode(errors="replace")):
                return None
            time.sleep(0.1)
        supervisor.terminate()
        lines = (output + log.read().decode(errors="replace")).splitlines()
        return "\n".join(["`ray start` failed or hung. It printed:", *lines[-_TAIL_LINES:]])


def as_arguments(flags: dict[str, Any]) -> list[str]:
    """A flag whose value is None or True stands alone, and one whose value is False is left out."""
    return [
        f"--{name}" if value is None or value is True else f"--{name}={value}"
        for name, value in flags.items()
        if value is not False
    ]


def _environment(spec: NodeSpec, executor: str) -> dict[str, str]:
    # Without the marks of a driver on this machine, whose watchdog would kill the supervisor.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(launch.MARK_PREFIX)}
    if executor in spec.gpus:
        inherited["CUDA_VISIBLE_DEVICES"] = ",".join(spec.gpus[executor])
    # Ray's workers import what Spark's do: --py-files, and Spark's own pyspark.zip.
    search = [os.path.abspath(entry) for entry in sys.path if not _is_pythons_own(entry)]
    return {**inherited, "PYTHONPATH": os.pathsep.join(search), "PYTHONUNBUFFERED": "1", **spec.env}


def _is_pythons_own(entry: str) -> bool:
    is_standard = entry.startswith(os.path.dirname(os.__file__)) and "-packages" not in entry
    sites = (*site.getsitepackages(), site.getusersitepackages())
    return is_standard or entry in sites or entry.endswith(".__path_hook__")

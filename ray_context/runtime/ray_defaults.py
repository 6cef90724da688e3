"""Overrides the defaults of Ray that are unsafe for a driver, while ray.init runs."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ray._common.utils import get_default_system_temp_dir
from ray._private import ray_constants, services, utils

from ray_context.runtime import processes

_DAY_SECONDS = 24 * 3600


def env_vars(*, starts_node: bool) -> dict[str, str]:
    """Returns the environment variables for ray.init, except those that the user has set."""
    # Ray leaks a metrics exporter each time it starts again, and one that wakes up while the
    # process exits causes a segmentation fault.
    defaults = {"RAY_metrics_report_interval_ms": 1000 * _DAY_SECONDS}
    if starts_node:
        # With these, losing the GCS or the raylet does not end the driver; `liveness` raises
        # instead. Without the second, Ray exits if the driver's parent is process 1, as it often
        # is in a container. The raylet gives its own children the true value.
        defaults["RAY_gcs_rpc_server_reconnect_timeout_s"] = 365 * _DAY_SECONDS
        defaults["RAY_RAYLET_PID"] = os.getpid()
    return {name: str(value) for name, value in defaults.items() if name not in os.environ}


def private_folders(options: Mapping[str, Any], env: Mapping[str, str]) -> dict[str, str]:
    """Returns the options of ray.init that keep a local Ray's files private to this user.

    Ray makes each folder that it is given accessible to all users, so it gets one inside a private
    folder.
    """
    folders, env = {}, {**os.environ, **env}
    if not options.get("_temp_dir"):
        parent = env.get("RAY_TMPDIR") or processes.short_temp_folder()
        folders["_temp_dir"] = str(processes.private_folder(Path(parent)) / "ray")
    config = options.get("_system_config") or {}
    chosen_folder = (
        options.get("object_spilling_directory")
        or config.get("object_spilling_directory")
        or env.get("RAY_object_spilling_directory")
    )
    # object_spilling_config describes a whole storage system, which may have no folders.
    if chosen_folder or not (
        config.get("object_spilling_config") or env.get("RAY_object_spilling_config")
    ):
        parent = chosen_folder or options.get("_temp_dir") or get_default_system_temp_dir()
        spill = processes.private_folder(Path(parent)) / "spill"
        spill.mkdir(exist_ok=True)
        folders["object_spilling_directory"] = str(spill)
    return folders


@contextmanager
def overrides(*, loopback: bool) -> Iterator[None]:
    """Changes what ray.init has no argument for. With `loopback`, a new node listens there."""
    with ExitStack() as stack:
        # Ray would set two SIGTERM handlers over the program's. The one in C++ prints a stack
        # trace, and aborts the process unless it has exited within three seconds.
        stack.enter_context(override_attribute(utils, "set_sigterm_handler", lambda handler: None))
        stack.enter_context(
            override_attribute(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)
        )
        # A SIGTERM for the driver's process group must not end Ray before the driver has stopped.
        popen_in_new_group = partial(services.ConsolePopen, process_group=0)
        stack.enter_context(override_attribute(services, "ConsolePopen", popen_in_new_group))
        if loopback:
            # Ray ignores a _node_ip_address of 127.0.0.1. This is its own default on macOS.
            stack.enter_context(override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False))
        yield


@contextmanager
def override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute for the duration of the block."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)

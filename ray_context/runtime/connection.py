"""Starts a Ray on this machine, or connects to one."""

from __future__ import annotations

import difflib
import inspect
import json
import logging
import os
import re
import socket
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray._common.utils import get_system_memory
from ray._private import ray_logging
from ray._private.services import canonicalize_bootstrap_address
from ray._private.utils import resolve_object_store_memory
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_context.environment import comparison, libraries, versions
from ray_context.errors import ContextError, RayLostError
from ray_context.runtime import liveness, ray_defaults, spark_on_ray
from ray_context.runtime.processes import ChildProcesses
from ray_context.settings import Console, RaySettings
from ray_context.spark import probe

_CONNECT_SECONDS = 10.0
_CHECK_SECONDS = 60.0
_DEATHS = "A worker died or was killed while executing a task|Raylet is terminated"
# HTTP/2's greeting, and the type of the frame with which a gRPC server must answer it.
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_SETTINGS_FRAME = b"\x04"
# Flags of `ray start` that ray.init takes without listing them.
_UNLISTED = {
    "memory": "_memory",
    "metrics_export_port": "_metrics_export_port",
    "node_ip_address": "_node_ip_address",
    "object_spilling_directory": "object_spilling_directory",
    "plasma_directory": "_plasma_directory",
    "system_config": "_system_config",
    "temp_dir": "_temp_dir",
}


@dataclass(frozen=True)
class Connection:
    """One stretch of being connected to Ray."""

    address_info: dict[str, Any]
    is_own_node: bool = False
    # The runtime_env to give actors, where the job's own could not be set.
    worker_env: dict[str, Any] = field(default_factory=dict)

    @property
    def is_open(self) -> bool:
        if not ray.is_initialized():
            return False
        return ray.get_runtime_context().get_worker_id() == self.address_info["worker_id"]


def check_other_nodes() -> None:
    """Compares the driver's environment with that of each other node that can hold a worker."""
    here = ray.get_runtime_context().get_node_id()
    ray.cloudpickle.register_pickle_by_value(probe)
    ask = ray.remote(probe.versions).options
    asked = {
        ask(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(n["NodeID"], False))
        .remote(comparison.PACKAGES): f"node {n['NodeID'][:8]} ({n['NodeManagerAddress']})"
        for n in ray.nodes()
        if n["Alive"] and "CPU" in n["Resources"] and n["NodeID"] != here
    }  # fmt: skip
    answers = {}
    # A node that does not answer may be leaving. If not, its workers will report it.
    for ref in ray.wait(list(asked), num_returns=len(asked), timeout=_CHECK_SECONDS)[0]:
        with suppress(RayError):
            answers[asked[ref]] = ray.get(ref)
    comparison.check(answers)


def start_local(
    cores: int, settings: RaySettings, paths: Sequence[Path]
) -> AbstractContextManager[Connection]:
    """Starts a Ray for this machine alone, which listens on loopback."""
    options = {"num_cpus": cores, **settings.node_options, **_as_options(settings.node_flags)}
    return _initialised({**options, "address": "local"}, settings, paths)


def start_head(
    ip: str, settings: RaySettings, paths: Sequence[Path]
) -> AbstractContextManager[Connection]:
    """For nodes elsewhere to join. It may be in a container, so it leaves no files behind."""
    options = {"num_cpus": 0, "num_gpus": 0, "_node_ip_address": ip, **settings.node_options}
    # The size is the executors'. Ray refuses one that a driver's pod, or its /dev/shm, cannot hold.
    most = resolve_object_store_memory(get_system_memory())
    options["object_store_memory"] = min(options.get("object_store_memory", most), most)
    options["_memory"] = 0  # or Ray refuses to start where little is free
    return _initialised({**options, "address": "local"}, settings, paths, is_head=True)


def connect(
    address: str, settings: RaySettings, paths: Sequence[Path]
) -> AbstractContextManager[Connection]:
    return _initialised({"address": address}, settings, paths)


@contextmanager
def join(paths: Sequence[Path]) -> Iterator[Connection]:
    """The Ray that the user has initialised, and will shut down."""
    if not paths:
        yield _connection()
        return
    if sum(node["Alive"] for node in ray.nodes()) > 1:
        raise ContextError(
            "extra_python_lib cannot reach other nodes once ray.init has been called. Pass "
            "ray.init runtime_env={'py_modules': [...]}, or leave connecting to init_orca_context."
        )
    with closing(ChildProcesses()) as launch:
        libraries.lay_out(paths, launch.folder)
        search = f"{launch.folder}{os.pathsep}${{PYTHONPATH}}"
        yield _connection(worker_env={"env_vars": {"PYTHONPATH": search}})


@contextmanager
def _initialised(
    options: dict[str, Any], settings: RaySettings, paths: Sequence[Path], *, is_head: bool = False
) -> Iterator[Connection]:
    loud = Console.log_output or settings.verbose
    level = logging.INFO if loud else logging.ERROR
    options = {"log_to_driver": loud, "logging_level": level, **options, **settings.options}
    own_node = options["address"] == "local"
    is_local = own_node and not is_head
    env = ray_defaults.variables(starts_node=own_node) | versions.java_on_path() | settings.env
    with ExitStack() as stack:
        launch = stack.enter_context(closing(ChildProcesses()))
        if not loud:
            _skip_reports_of_deaths(stack)
        if is_head:  # Ray opens this folder to all users, but the one around it stays private.
            options["_temp_dir"] = str(launch.folder / "ray")
        if is_local:
            options |= ray_defaults.private_folders(options, env)
        if paths:
            given = options.get("runtime_env") or {}
            modules = [*given.get("py_modules", ()), *_modules(paths, launch.folder / "lib")]
            options["runtime_env"] = {**given, "py_modules": modules}
        try:
            with launch.starting(env, quiet=not loud), ray_defaults.overridden(loopback=is_local):
                if not own_node:
                    options["address"] = _reachable(options["address"])
                info = _init(options, stack).address_info
        except BaseException as error:
            ray.shutdown()
            if isinstance(error, Exception) and not isinstance(error, ContextError):
                raise ContextError(f"Ray did not start: {error}") from error
            raise
        connection = _connection(info, is_own_node=own_node)
        stack.callback(_shut_down, connection)
        if own_node:
            os.chmod(info["session_dir"], 0o700)  # it may be in a folder that the user has named
            stack.enter_context(liveness.watching())
        stack.callback(_stop_spark_on, connection)
        yield connection


def _skip_reports_of_deaths(stack: ExitStack) -> None:
    """Ray prints a paragraph of guesses, even with log_to_driver off. Our errors give the cause.

    This is the filter of RAY_DEDUP_LOGS_SKIP_REGEX, which is read only when Ray is imported.
    """
    with suppress(AttributeError):  # it is private, and not worth failing for
        lines = ray_logging.stdout_deduplicator
        stack.callback(setattr, lines, "skip_re", theirs := lines.skip_re)
        lines.skip_re = re.compile(f"{theirs.pattern}|{_DEATHS}" if theirs else _DEATHS)


def _init(options: dict[str, Any], stack: ExitStack) -> Any:
    if threading.current_thread() is threading.main_thread():
        return ray.init(**options)

    # Linux kills Ray's processes when the thread that started them ends, so keep one that does not.
    result: Future[Any] = Future()
    stopped = threading.Event()
    stack.callback(stopped.set)

    def start_and_stay() -> None:
        try:
            result.set_result(ray.init(**options))
        except BaseException as error:
            result.set_exception(error)
        stopped.wait()

    threading.Thread(target=start_and_stay, name="orca-ray", daemon=True).start()
    return result.result()


def _stop_spark_on(connection: Connection) -> None:
    if connection.is_open:
        with suppress(RayLostError):
            spark_on_ray.stop_live_session()


def _shut_down(connection: Connection) -> None:
    if connection.is_open:
        ray.shutdown()


def _connection(info: dict[str, Any] | None = None, **rest: Any) -> Connection:
    driver = ray.get_runtime_context()
    known = {
        "address": driver.gcs_address,
        "gcs_address": driver.gcs_address,
        "node_id": driver.get_node_id(),
        "node_ip_address": ray.util.get_node_ip_address(),
        "worker_id": driver.get_worker_id(),
    }
    return Connection({**(info or {}), **known}, **rest)


def _modules(paths: Sequence[Path], folder: Path) -> list[str]:
    libraries.lay_out(paths, folder)
    return [str(entry) for entry in folder.iterdir() if entry.is_dir() or entry.suffix == ".py"]


def _as_options(flags: dict[str, Any]) -> dict[str, Any]:
    """Flags of `ray start` as arguments of ray.init."""
    listed = inspect.signature(ray.init).parameters
    options = {}
    for flag, value in flags.items():
        name = flag.lstrip("-").replace("-", "_")
        if name not in listed and name not in _UNLISTED:
            _check_flag(flag)
            warnings.warn(f"extra_params[{flag!r}] has no effect on a local Ray.", stacklevel=2)
            continue
        with suppress(TypeError, ValueError):  # a flag's value is text, often of a number or JSON
            value = json.loads(value)
        options[_UNLISTED.get(name, name)] = value
    return options


def _check_flag(flag: str) -> None:
    """Refuses a flag that `ray start` would refuse on a cluster."""
    from ray.scripts.scripts import start  # only now, since it takes a while to import

    known = [name.lstrip("-") for parameter in start.params for name in parameter.opts]
    if (name := flag.lstrip("-").replace("_", "-")) not in known:
        [nearest] = difflib.get_close_matches(name, known, n=1, cutoff=0)
        raise ContextError(
            f"extra_params[{flag!r}] is not a flag of `ray start`. The nearest is {nearest!r}."
        )


def _reachable(address: str) -> str:
    """`address` as host:port, once something answers there. ray.init would retry for minutes."""
    remedy = "Give the host:port that `ray start --head` printed, or no address for a local Ray."
    if "://" in address:
        raise ContextError(f"Ray Client addresses such as {address} are not supported. {remedy}")
    try:
        resolved = str(canonicalize_bootstrap_address(address))
        host, _, port = resolved.rpartition(":")
        target = (host.strip("[]"), int(port))
    except (OSError, ValueError) as error:
        raise ContextError(f"No Ray cluster was found at {address!r}: {error} {remedy}") from error
    deadline = time.monotonic() + _CONNECT_SECONDS
    while True:
        try:
            _greet(target)
        except OSError as error:
            if time.monotonic() > deadline:
                raise ContextError(
                    f"No Ray cluster answered at {address} in {_CONNECT_SECONDS:g} s ({error}). "
                    f"{remedy}"
                ) from error
            time.sleep(0.5)
        else:
            return resolved


def _greet(target: tuple[str, int]) -> None:
    with socket.create_connection(target, _CONNECT_SECONDS) as server:
        if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
            return
        server.sendall(_PREFACE)
        with server.makefile("rb") as answer:
            if answer.read(4)[3:] != _SETTINGS_FRAME:
                raise ConnectionError("another kind of server listens there")

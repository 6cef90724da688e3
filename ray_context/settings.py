"""The caller's arguments, checked before anything starts."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from ray_context import modes
from ray_context.arguments import positive_int, refuse_unknown, size_in_bytes
from ray_context.environment import libraries, versions
from ray_context.errors import ContextError

RUNTIMES = ("spark", "ray")
DEFAULT_CORES = 2
_LOG_LEVELS = ("ALL", "TRACE", "DEBUG", "INFO", "WARN", "ERROR", "FATAL", "OFF")
# Orca's arguments for parts that do not exist here: Redis, a gateway on each executor.
_WITHOUT_EFFECT = ("redis_port", "redis_password", "init_executor_gateway")
_KEYWORDS = (
    *("cluster_mode", "runtime", "cores", "memory", "num_nodes", "init_ray_on_spark", "sc"),
    *("conf", "spark_log_level", "redirect_spark_log", "python_location", "extra_python_lib"),
    *("master", "container_image", "driver_cores", "driver_memory", "jars", "start_timeout"),
    *("extra_executor_memory_for_ray", "penv_archive", "additional_archive", "hadoop_conf"),
    *("hadoop_user_name", "spark_yarn_archive", "enable_numa_binding"),
    *("num_ray_nodes", "ray_node_cpu_cores", "num_cpus", "object_store_memory", "system_config"),
    *("env", "extra_params", "include_webui", "verbose"),
    *_WITHOUT_EFFECT,
)
# Matches "-Dname" where a Java option gives that property a secret.
_SECRET_PROPERTY = re.compile(
    r"""-D(?=
        # The name ends in a word for a secret.
        [^\s=]*(secret|passw(or)?d|passphrase|\.pwd|token|(access|secret|api|account).?key)=\S
        # Such a word is followed by an account or a stage, and not by a fact about the secret.
      | [^\s=]*(secret|passw(or)?d|(access|api|account).?key)[._-]
        (?![^\s=]*(file|path|dir|location|name|id|provider|class|type|length|ttl|timeout)=)
        [^\s=]+=(?!/|file:|true\b|false\b)\S
        # The value is an address with a password in it.
      | [^\s=]+=\S*(://[^\s/:@]*:[^\s/@]+@|[?&;](password|pwd)=[^\s&;])
    )[^\s=]+""",
    re.IGNORECASE | re.VERBOSE,
)


class Console:
    """Holds `OrcaContext.log_output`, which is read whenever Spark or Ray starts."""

    log_output: ClassVar[bool] = False


@dataclass(frozen=True, kw_only=True)
class SparkSettings:
    memory: int
    conf: dict[str, str]
    log_level: str
    redirect_log: bool
    python: str | None

    @property
    def quiet(self) -> bool:
        return self.redirect_log and not Console.log_output


@dataclass(frozen=True, kw_only=True)
class RaySettings:
    address: str | None  # None starts a Ray on this machine
    env: dict[str, str]
    verbose: bool
    node_flags: dict[str, Any]  # in the spelling of `ray start`
    node_options: dict[str, Any]  # for ray.init, where it starts the node
    options: dict[str, Any]  # for ray.init in any case


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    """For Spark on a cluster. Each mode reads those that concern it."""

    master: str | None
    container_image: str | None
    driver_cores: int
    driver_memory: int
    ray_memory: int | None  # in each executor's container
    penv_archive: str | None
    additional_archive: str | None
    hadoop_conf: str | None
    hadoop_user_name: str | None
    spark_yarn_archive: str | None
    jars: str | None
    enable_numa_binding: bool
    start_timeout: float  # for each of the application, its executors and their Ray nodes


@dataclass(frozen=True, kw_only=True)
class Settings:
    runtime: str
    mode: str | None
    cores: int | None
    executors: int | None
    nodes: int | None  # Ray's
    node_cores: int | None  # Ray's, where they differ from Spark's
    libraries: tuple[Path, ...]
    spark: SparkSettings
    ray: RaySettings
    cluster: ClusterSettings

    @property
    def is_for_a_cluster(self) -> bool:
        return self.mode not in (None, "local")

    @staticmethod
    def parse(runtime: str, cores: object, nodes: object, kwargs: Mapping[str, Any]) -> Settings:
        if runtime not in RUNTIMES:
            raise ContextError(f'runtime must be "spark" or "ray", not {runtime!r}.')
        rest = {k: v for k, v in kwargs.items() if v is not None and k not in _WITHOUT_EFFECT}
        _check_keywords(rest, runtime)
        node_cores = rest.pop("ray_node_cpu_cores", rest.pop("num_cpus", None))
        return Settings(
            runtime=runtime,
            mode=parse_mode(rest.pop("cluster_mode", None), runtime),
            cores=_count("cores", cores),
            executors=_count("num_nodes", nodes),
            nodes=_count("num_nodes", rest.pop("num_ray_nodes", nodes)),
            node_cores=_count("ray_node_cpu_cores", node_cores),
            libraries=libraries.parse(rest.pop("extra_python_lib", ())),
            spark=_take_spark(rest),
            cluster=_take_cluster(rest),
            ray=_take_ray(rest, runtime),
        )


def parse_mode(cluster_mode: object, runtime: str) -> str | None:
    if cluster_mode is None:
        return None
    if runtime == "ray":
        raise ContextError(
            f'runtime="ray" takes no cluster_mode, and got {cluster_mode!r}. Leave it out for a '
            "local Ray, or pass address= for a cluster."
        )
    mode = str(cluster_mode).lower()
    mode = modes.ALIASES.get(mode, mode)
    if mode not in modes.MODES:
        valid = ", ".join(f'"{name}"' for name in modes.MODES)
        raise ContextError(f"cluster_mode={cluster_mode!r} is unknown. Use None or {valid}.")
    return mode


def _check_keywords(given: Mapping[str, Any], runtime: str) -> None:
    # ray.init does not list all that it takes. It checks the names with an underscore itself.
    of_ray = {
        *inspect.signature(versions.require("ray").init).parameters.keys() - {"kwargs"},
        "object_spilling_directory",
        *(name for name in given if name.startswith("_")),
    }
    if runtime == "spark" and (misplaced := given.keys() & of_ray - {*_KEYWORDS}):
        raise ContextError(
            f'{min(misplaced)}= goes to ray.init, which needs runtime="ray". Pass that too, or '
            "give a flag of `ray start` in extra_params=."
        )
    refuse_unknown("The context", given, {*_KEYWORDS, *of_ray}, ContextError)
    if "init_ray_on_spark" in given:  # init_orca_context takes it before this point
        raise ContextError("A RayContext takes no init_ray_on_spark=. Call its init() instead.")


def _take_cluster(rest: dict[str, Any]) -> ClusterSettings:
    def text(name: str) -> str | None:
        value = rest.pop(name, None)
        parts = value if isinstance(value, list | tuple) else [value]
        if value is not None and not all(isinstance(part, str | os.PathLike) for part in parts):
            raise ContextError(f"{name} must be text, not {value!r}.")
        return ",".join(map(os.fspath, parts)) if value else None

    extra = "extra_executor_memory_for_ray"
    seconds = rest.pop("start_timeout", 300)
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < 1e9:
        raise ContextError(f"start_timeout must be a number of seconds above 0, not {seconds!r}.")
    return ClusterSettings(
        master=text("master"),
        container_image=text("container_image"),
        driver_cores=positive_int("driver_cores", rest.pop("driver_cores", 4)),
        driver_memory=size_in_bytes("driver_memory", rest.pop("driver_memory", "2g")),
        ray_memory=size_in_bytes(extra, rest.pop(extra)) if extra in rest else None,
        penv_archive=text("penv_archive"),
        additional_archive=text("additional_archive"),
        hadoop_conf=text("hadoop_conf"),
        hadoop_user_name=text("hadoop_user_name"),
        spark_yarn_archive=text("spark_yarn_archive"),
        jars=text("jars"),
        enable_numa_binding=bool(rest.pop("enable_numa_binding", False)),
        start_timeout=float(seconds),
    )


def _take_spark(rest: dict[str, Any]) -> SparkSettings:
    level = str(rest.pop("spark_log_level", "WARN")).upper()
    if level not in _LOG_LEVELS:
        raise ContextError(f"spark_log_level must be one of {', '.join(_LOG_LEVELS)}, not {level}.")
    conf = _take_mapping(rest, "conf")
    for key, value in conf.items():
        if str(key).endswith("JavaOptions") and (found := _SECRET_PROPERTY.search(str(value))):
            raise ContextError(
                f"conf[{key!r}] sets {found[0]}, and any user of a machine can read a JVM's "
                "options in its process list. Move that option to a file that only you can read, "
                "and write @/path/to/file in its place."
            )
    return SparkSettings(
        memory=size_in_bytes("memory", rest.pop("memory", "2g")),
        conf={k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in conf.items()},
        log_level=level,
        redirect_log=bool(rest.pop("redirect_spark_log", True)),
        python=rest.pop("python_location", None),
    )


def _take_ray(rest: dict[str, Any], runtime: str) -> RaySettings:
    node_options: dict[str, Any] = {"include_dashboard": bool(rest.pop("include_webui", False))}
    if "object_store_memory" in rest:
        size = size_in_bytes("object_store_memory", rest.pop("object_store_memory"))
        node_options["object_store_memory"] = size
    if "system_config" in rest:
        node_options["_system_config"] = _take_mapping(rest, "system_config")
    address = rest.pop("address", None) or os.environ.get("RAY_ADDRESS") or "local"
    return RaySettings(
        address=str(address) if runtime == "ray" and address != "local" else None,
        env={name: str(value) for name, value in _take_mapping(rest, "env").items()},
        verbose=bool(rest.pop("verbose", False)),
        node_flags=_take_mapping(rest, "extra_params"),
        node_options=node_options,
        options=rest if runtime == "ray" else {},
    )


def _count(name: str, value: object) -> int | None:
    return None if value is None else positive_int(name, value)


def _take_mapping(rest: dict[str, Any], name: str) -> dict[str, Any]:
    value = rest.pop(name, {})
    if not isinstance(value, Mapping):
        raise ContextError(f"{name} must be a dict, not {type(value).__name__}.")
    return dict(value)

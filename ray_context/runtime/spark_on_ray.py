"""Spark with its executors in Ray actors, through raydp."""

from __future__ import annotations

import math
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import ray
from pyspark import SparkContext
from pyspark.sql import SparkSession
from ray.util.placement_group import PlacementGroup

from ray_context.environment import versions
from ray_context.errors import ContextError, ResourceError
from ray_context.settings import SparkSettings
from ray_context.spark import session as spark

# What raydp needs opened on Java 17: more than Spark opens by itself.
_OPENED = (
    *("java.io", "java.lang", "java.lang.invoke", "java.math", "java.net", "java.nio", "java.text"),
    *("java.util", "java.util.concurrent", "java.util.concurrent.atomic"),
    *("sun.nio.ch", "sun.nio.cs", "sun.security.action", "sun.util.calendar"),
)
_ADD_OPENS = " ".join(
    ["-XX:+IgnoreUnrecognizedVMOptions"]  # Java 8 does not know --add-opens
    + [f"--add-opens=java.base/{name}=ALL-UNNAMED" for name in _OPENED]
)
_JAVA_OPTIONS = (
    "spark.executor.extraJavaOptions",
    "spark.driver.extraJavaOptions",
    "spark.ray.raydp_app_master.extraJavaOptions",
)
_EXECUTOR_CPUS = "spark.ray.raydp_spark_executor.actor.resource.cpu"
_MASTER_CPUS = "spark.ray.raydp_spark_master.actor.resource.CPU"
_EXECUTOR_SECONDS = 120
# What raydp or its application master reads. It puts all that it is given on command lines.
_READ_BY_RAYDP = (
    *("raydp.", "spark.ray.", "spark.preferClassPath", "spark.log4j.config.file.name"),
    *("spark.driver.host", "spark.driver.bindAddress", "spark.driver.extra", *_JAVA_OPTIONS),
    *("spark.dynamicAllocation.", "spark.shuffle.service.", "spark.network.", "spark.rpc."),
    "spark.authenticate",
)


def is_raydp(sc: SparkContext) -> bool:
    return str(sc.master).startswith("ray://")


def can_convert(sc: SparkContext) -> bool:
    """Whether raydp's conversion works in this session. In a bare one it kills the executor."""
    # With raydp's fault_tolerant_mode=False the driver's JVM is not connected to Ray.
    if not (is_raydp(sc) and spark.jvm().io.ray.api.Ray.isInitialized()):
        return False
    conf = sc.getConf()
    given = [conf.get(key, "") for key in _JAVA_OPTIONS]
    return all(f"java.base/{name}=" in options for options in given for name in _OPENED)


def held_cpus(sc: SparkContext) -> int:
    """The Ray CPUs that the session's executors keep from the workers."""
    conf = sc.getConf()
    each = float(conf.get(_EXECUTOR_CPUS, "1"))
    return math.ceil(each * int(conf.get("spark.executor.instances", "1")))


@contextmanager
def start_spark(executors: int, cores: int, settings: SparkSettings) -> Iterator[SparkSession]:
    """A session whose executors take no Ray CPUs: Spark and the workers take turns on the cores."""
    raydp = versions.require("raydp")
    _check_jvm_can_load_raydp()
    _check_memory(executors, settings.memory)

    def start(conf: dict[str, Any]) -> SparkSession:
        for key in _JAVA_OPTIONS:
            conf[key] = f"{_ADD_OPENS} {conf.get(key, '')}".strip()
        # The name is also that of an actor, which outlives the session for a moment.
        name = conf.pop("spark.app.name", f"orca-{uuid.uuid4().hex[:8]}")
        heap = f"{settings.memory >> 20}m"
        keys = conf.keys() - {"spark.authenticate.secret"}
        own = {key: conf.pop(key) for key in keys if key.startswith(_READ_BY_RAYDP)}
        with _in_running_jvm(conf):  # a new JVM reads them from its properties file
            session = raydp.init_spark(
                name, executors, cores, heap, placement_group=places, configs=own
            )
        for key, value in conf.items():
            if not key.startswith("spark."):  # such as Hadoop's, which that file cannot carry
                session.conf.set(key, value)
        return session

    conf = {_EXECUTOR_CPUS: "0", _MASTER_CPUS: "0"}
    if "spark.driver.host" not in settings.conf:  # raydp's own choice, which the web UI follows
        conf |= dict.fromkeys(spark.ON_LOOPBACK, ray.util.get_node_ip_address())
    with (
        _places(executors, settings.memory) as places,
        spark.start(start, conf, settings, stop=lambda _: raydp.stop_spark()) as session,
    ):
        _await_executor(session)
        yield session


@contextmanager
def _in_running_jvm(conf: Mapping[str, str]) -> Iterator[None]:
    """Sets `conf` as system properties of the JVM, if there is one. A new session reads those."""
    with ExitStack() as stack:
        if (jvm := spark.jvm()) is not None:
            for key, value in conf.items():
                if (earlier := jvm.System.setProperty(key, value)) is None:
                    stack.callback(jvm.System.clearProperty, key)
                else:
                    stack.callback(jvm.System.setProperty, key, earlier)
        yield


@contextmanager
def _places(executors: int, memory: int) -> Iterator[PlacementGroup | None]:
    """Spreads executors over the nodes that have CPUs. Asking for none, they would go anywhere."""
    if sum(node["Alive"] for node in ray.nodes()) == 1:
        yield None
        return
    wanted = {"ray.io/node-id": f"in({','.join(node['NodeID'] for node in _working_nodes())})"}
    bundles = [{"memory": float(memory)}] * executors
    places = ray.util.placement_group(bundles, "SPREAD", bundle_label_selector=[wanted] * executors)
    try:
        if not places.wait(_EXECUTOR_SECONDS):
            raise ResourceError(
                f"Spark needs {executors} executor(s) of {memory / 2**30:.1f} GB, and after "
                f"{_EXECUTOR_SECONDS} s Ray has free: {ray.available_resources()}. Pass a smaller "
                "memory=."
            )
        yield places
    finally:
        if ray.is_initialized():  # or this would start a new Ray
            with suppress(Exception):  # from a cluster that has gone since
                ray.util.remove_placement_group(places)


def _working_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]]


def stop_live_session() -> None:
    """Stops a session from the user's `raydp.init_spark`, whose Ray is about to go."""
    sc = spark.live_context()
    if sc is not None and is_raydp(sc):
        versions.require("raydp").stop_spark()


def _check_jvm_can_load_raydp() -> None:
    jvm = spark.jvm()
    if jvm is not None and "raydp" not in jvm.System.getProperty("java.class.path"):
        raise ContextError(
            "Spark cannot start on Ray: an earlier Spark session left this interpreter with a JVM "
            'that lacks raydp. Restart the interpreter, or use cluster_mode="local".'
        )


def _check_memory(executors: int, memory: int) -> None:
    nodes = [node["Resources"].get("memory", 0) for node in _working_nodes()]
    if sum(have // memory for have in nodes) < executors:
        sizes = " + ".join(f"{have / 2**30:.1f}" for have in nodes)
        raise ResourceError(
            f"Spark needs {executors} executor(s) of {memory / 2**30:.1f} GB, and Ray's nodes have "
            f"{sizes} GB. Pass a smaller memory=."
        )


def _await_executor(session: SparkSession) -> None:
    # Without one, Spark's first job would wait for ever.
    scala_context = session.sparkContext._jsc.sc()
    deadline = time.monotonic() + _EXECUTOR_SECONDS
    while scala_context.getExecutorIds().isEmpty():
        if time.monotonic() > deadline:
            raise ResourceError(
                f"No Spark executor started on Ray in {_EXECUTOR_SECONDS} s. Each node needs Java "
                "on its PATH, raydp and pyspark at the driver's paths, and free memory. Ray has "
                f"free: {ray.available_resources()}."
            )
        time.sleep(0.1)

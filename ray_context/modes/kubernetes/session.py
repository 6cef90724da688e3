"""Starts Spark with executors in Kubernetes pods, for a driver under python or spark-submit."""

from __future__ import annotations

import os
import re
import socket
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from pyspark.sql import SparkSession

from ray_context.errors import ContextError
from ray_context.modes import spark_conf
from ray_context.modes.kubernetes import api, pod_wait
from ray_context.runtime import memory
from ray_context.runtime.memory import MIB
from ray_context.settings import Settings, SparkSettings
from ray_context.spark import probe
from ray_context.spark import session as spark

_IMAGE = "spark.kubernetes.container.image"
_EXECUTOR_IMAGE = "spark.kubernetes.executor.container.image"
_DRIVER_POD = "spark.kubernetes.driver.pod.name"
_VOLUMES = "spark.kubernetes.executor.volumes."
_ENVIRONMENT = "python_env"  # the folder into which penv_archive is unpacked
_EXTRA_SHARED_MEMORY = 512 * MIB  # for a DataLoader, which passes batches in /dev/shm
_DRIVER_OVERHEAD = 2048 * MIB  # Python with a framework, Ray's head and the JVM's own overhead
_DEFAULTS = {
    # Spark would wait for pods inside its constructor, where a timeout could not delete them.
    "spark.scheduler.minRegisteredResourcesRatio": "0",
    # When too many pods fail, Spark spends all of this time before it deletes the rest.
    "spark.kubernetes.executorSnapshotsSubscribersShutdownGracePeriod": "3s",
}


def start_spark(settings: Settings) -> AbstractContextManager[SparkSession]:
    """Starts Spark for a program that `python` has started."""
    if settings.mode == "k8s-cluster":
        raise ContextError(
            'cluster_mode="k8s-cluster" runs the driver in a pod, which only spark-submit can '
            "do. Run: spark-submit --master k8s://https://HOST:PORT --deploy-mode cluster --conf "
            f'{_IMAGE}=IMAGE local:///PATH/IN/IMAGE/job.py, or use cluster_mode="k8s-client".'
        )
    conf = spark_conf.from_settings(settings)
    conf["spark.master"] = master_url(conf.get("spark.master") or settings.cluster.master)
    conf |= _image_conf(conf, settings)
    archive = settings.cluster.penv_archive
    python = (
        settings.spark.python
        or (f"./{_ENVIRONMENT}/bin/python" if archive else None)
        or conf.get("spark.pyspark.python")
        or os.environ.get("PYSPARK_PYTHON")
        or "python3"  # the image's Python, since the driver's path need not exist there
    )
    # The user's settings are in `conf` already.
    spark_settings = replace(settings.spark, conf={}, python=python)
    return _session(conf, spark_settings, settings, archive)


def start_submitted(
    conf: dict[str, str], spark_settings: SparkSettings, settings: Settings
) -> AbstractContextManager[SparkSession]:
    """Starts Spark for a program under spark-submit. `conf` has the command's settings."""
    if api.is_in_cluster_mode(conf):
        check_driver_memory(spark.jvm_conf())
    return _session(conf | _image_conf(conf, settings), spark_settings, settings, None)


def master_url(master: str | None) -> str:
    """Checks `master`, and adds the https:// that only spark-submit would fill in by itself."""
    remedy = "Pass master='k8s://https://HOST:PORT', with the address from `kubectl cluster-info`."
    if not master:
        raise ContextError(f"Kubernetes needs the address of its API server. {remedy}")
    address = master.removeprefix("k8s://")
    url = address if "://" in address else f"https://{address}"
    with suppress(ValueError):
        parts = urlsplit(url)
        is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if is_http and address != master:
            return f"k8s://{url}"
    raise ContextError(f"{master!r} is not the address of a Kubernetes API server. {remedy}")


def shared_memory_conf(conf: Mapping[str, str], store_bytes: int) -> dict[str, str]:
    """Returns the settings that mount a /dev/shm for the object store, unless the user has one.

    A pod's default /dev/shm has only 64 MiB. The size is a limit and reserves nothing, since what
    is written there counts as the container's memory.
    """
    if _mounts_shared_memory(conf):
        return {}  # Kubernetes refuses a second mount on one path
    volume = f"{_VOLUMES}emptyDir.orca-shm"
    return {
        f"{volume}.mount.path": "/dev/shm",
        f"{volume}.options.medium": "Memory",
        f"{volume}.options.sizeLimit": f"{(store_bytes + _EXTRA_SHARED_MEMORY) // MIB}Mi",
    }


def check_driver_memory(conf: Mapping[str, str]) -> None:
    """Warns if the driver's pod is small, since Kubernetes may kill it with no word in its log."""
    heap = memory.spark_size(conf, "spark.driver.memory") or 1024 * MIB
    factor = conf.get("spark.driver.memoryOverheadFactor") or conf.get(
        "spark.kubernetes.memoryOverheadFactor", "0.4"
    )
    overhead = memory.spark_size(conf, "spark.driver.memoryOverhead") or max(
        int(heap * float(factor)), 384 * MIB
    )
    if overhead < _DRIVER_OVERHEAD:
        warnings.warn(
            f"The driver's pod has {overhead // MIB} MiB beside the JVM's heap for Python and "
            "Ray's head, and Kubernetes kills it if they outgrow that. Give spark-submit --conf "
            f"spark.driver.memoryOverhead={_DRIVER_OVERHEAD // MIB}m.",
            stacklevel=2,
        )


def driver_host_conf(conf: Mapping[str, str]) -> dict[str, str]:
    """Returns the driver's IP as its host, since the pods' DNS seldom knows its host name."""
    is_chosen = conf.keys() & {"spark.driver.host", "spark.driver.bindAddress"}
    if is_chosen or os.environ.keys() & {"SPARK_LOCAL_IP", "SPARK_LOCAL_HOSTNAME"}:
        return {}
    with suppress(OSError):  # behind a proxy, the server may have no address here
        server = urlsplit(conf["spark.master"].removeprefix("k8s://")).hostname or ""
        address = probe.address_toward(server)
        # Loopback means that the server is behind a tunnel, and pods cannot reach us there.
        if not address.startswith("127.") and ":" not in address:
            return {"spark.driver.host": address}
    return {}


@contextmanager
def _session(
    conf: dict[str, str], spark_settings: SparkSettings, settings: Settings, archive: str | None
) -> Iterator[SparkSession]:
    _check_allocator(conf)
    store, seconds = spark_conf.node_memory(conf, settings).store, settings.cluster.start_timeout
    with ExitStack() as stack:
        uris = [f"{stack.enter_context(_archive_uri(archive))}#{_ENVIRONMENT}"] if archive else []
        start = partial(_build, store, uris)
        session = stack.enter_context(spark.start(start, conf, spark_settings, seconds=seconds))
        pod_wait.wait_for_executors(session.sparkContext, settings)
        yield session


def _build(store_bytes: int, archives: list[str], conf: dict[str, str]) -> SparkSession:
    # Start the JVM first, because it reads spark-defaults.conf and holds the Kubernetes client.
    conf = {**_DEFAULTS, **spark.jvm_conf(), **conf}
    conf |= shared_memory_conf(conf, store_bytes) | driver_host_conf(conf)
    if archives:
        conf["spark.archives"] = ",".join(filter(None, [conf.get("spark.archives"), *archives]))
    with api.pods(conf) as pods:
        # This request also reveals a wrong address or account, before any pod is created.
        for pod in pods.named(socket.gethostname()):
            address = pod.get("status", {}).get("podIP")
            if address and probe.is_own_address(address):
                # This pod then owns the executors, so they go with it even if it is killed.
                conf.setdefault(_DRIVER_POD, pod["metadata"]["name"])
    return spark.build(conf)


def _image_conf(conf: Mapping[str, str], settings: Settings) -> dict[str, str]:
    if conf.get(_IMAGE) or conf.get(_EXECUTOR_IMAGE):
        return {}
    if not settings.cluster.container_image:
        raise ContextError(
            "Kubernetes needs an image for the executors. Pass container_image=, naming one that "
            "has the driver's versions of Spark and Python."
        )
    return {_IMAGE: settings.cluster.container_image}


def _check_allocator(conf: Mapping[str, str]) -> None:
    key = "spark.kubernetes.allocation.pods.allocator"
    if conf.get(key) in ("statefulset", "deployment"):
        raise ContextError(
            f"Under {key}={conf[key]} an executor's command line lacks its id, which orca needs "
            "to start a Ray node in each executor. Unset that setting."
        )


@contextmanager
def _archive_uri(archive: str) -> Iterator[str]:
    """Yields a URI from which executors can fetch the archive during the block."""
    if re.match(r"[a-z][a-z0-9+.-]*:/", archive):
        yield archive.partition("#")[0]
        return
    path = Path(archive).expanduser().absolute()
    if not os.path.isfile(path) and "#" in archive:  # it ends in #folder, as on YARN
        path = Path(archive.rpartition("#")[0]).expanduser().absolute()
    if not os.path.isfile(path):
        raise ContextError(
            f"penv_archive={archive!r} is not a file. Make one with conda-pack or venv-pack, or "
            "leave it out to use the image's Python."
        )
    # Link it under a plain name, because Spark splits a name at a comma, even an escaped one.
    suffix = ".tar.gz" if path.name.lower().endswith(".tar.gz") else path.suffix
    with tempfile.TemporaryDirectory(prefix="orca-") as folder:
        link = Path(folder, f"orca-environment{suffix}")
        link.symlink_to(path)
        yield link.as_uri()


def _mounts_shared_memory(conf: Mapping[str, str]) -> bool:
    mounts = (v for k, v in conf.items() if k.startswith(_VOLUMES) and k.endswith(".mount.path"))
    if any(path.rstrip("/") == "/dev/shm" for path in mounts):
        return True
    template = conf.get("spark.kubernetes.executor.podTemplateFile")
    if not template:
        return False
    try:
        text = Path(re.sub("^(file|local):(//)?", "", template)).read_text(errors="replace")
    except OSError:
        return True  # A remote template may have one. If not, Ray puts its store on disk.
    return bool(re.search(r"""(?m)^[^#\n]*mountPath["']?\s*:\s*["']?/dev/shm/?(?![\w./-])""", text))

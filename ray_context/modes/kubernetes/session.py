"""Executors in Kubernetes pods, for a driver that python or spark-submit has started."""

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
_ENVIRONMENT = "python_env"  # the folder that penv_archive becomes
_SHARED_BESIDE_STORE = 512 * MIB  # a DataLoader's processes pass their batches there
_DRIVER_BESIDE_HEAP = 2048 * MIB  # Python with a framework, Ray's head and the JVM's own overhead
_DEFAULTS = {
    # Spark would wait for pods inside its constructor, where a time-out could not delete them.
    "spark.scheduler.minRegisteredResourcesRatio": "0",
    # When too many pods fail, Spark spends all of this time before it deletes the rest.
    "spark.kubernetes.executorSnapshotsSubscribersShutdownGracePeriod": "3s",
}


def start_spark(settings: Settings) -> AbstractContextManager[SparkSession]:
    """For a program that python has started."""
    if settings.mode == "k8s-cluster":
        raise ContextError(
            'cluster_mode="k8s-cluster" runs the driver in a pod, which takes spark-submit. '
            "Run: spark-submit --master k8s://https://HOST:PORT --deploy-mode cluster --conf "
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
        or "python3"  # the image's, where the driver's own path means nothing
    )
    # The user's settings are in `conf` already.
    own = replace(settings.spark, conf={}, python=python)
    return _running(conf, own, settings, archive)


def submitted(
    conf: dict[str, str], own: SparkSettings, settings: Settings
) -> AbstractContextManager[SparkSession]:
    """For a program under spark-submit. `conf` has the command's settings."""
    if api.is_in_cluster_mode(conf):
        check_driver_memory(spark.jvm_conf())
    return _running(conf | _image_conf(conf, settings), own, settings, None)


def master_url(master: str | None) -> str:
    """With its scheme, which spark-submit would fill in and a session's builder would not."""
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
    """A /dev/shm for the object store, unless the user has one. A pod's own has 64 MiB.

    The size is a limit and reserves nothing: what is written counts as the container's memory.
    """
    if _mounts_shared_memory(conf):
        return {}  # Kubernetes refuses a second mount on one path
    volume = f"{_VOLUMES}emptyDir.orca-shm"
    return {
        f"{volume}.mount.path": "/dev/shm",
        f"{volume}.options.medium": "Memory",
        f"{volume}.options.sizeLimit": f"{(store_bytes + _SHARED_BESIDE_STORE) // MIB}Mi",
    }


def check_driver_memory(given: Mapping[str, str]) -> None:
    """Warns of a small driver's pod, which Kubernetes may kill without saying why in its log."""
    heap = memory.spark_size(given, "spark.driver.memory") or 1024 * MIB
    factor = given.get("spark.driver.memoryOverheadFactor") or given.get(
        "spark.kubernetes.memoryOverheadFactor", "0.4"
    )
    overhead = memory.spark_size(given, "spark.driver.memoryOverhead") or max(
        int(heap * float(factor)), 384 * MIB
    )
    if overhead < _DRIVER_BESIDE_HEAP:
        warnings.warn(
            f"The driver's pod has {overhead // MIB} MiB beside the JVM's heap for Python and "
            "Ray's head, and Kubernetes kills it if they outgrow that. Give spark-submit --conf "
            f"spark.driver.memoryOverhead={_DRIVER_BESIDE_HEAP // MIB}m.",
            stacklevel=2,
        )


def driver_host_conf(conf: Mapping[str, str]) -> dict[str, str]:
    """Spark would give the pods this machine's name, which their DNS seldom knows."""
    is_chosen = conf.keys() & {"spark.driver.host", "spark.driver.bindAddress"}
    if is_chosen or os.environ.keys() & {"SPARK_LOCAL_IP", "SPARK_LOCAL_HOSTNAME"}:
        return {}
    with suppress(OSError):  # behind a proxy, the server may have no address here
        server = urlsplit(conf["spark.master"].removeprefix("k8s://")).hostname or ""
        address = probe.address_toward(server)
        # Loopback means a tunnel, which says nothing of the way back.
        if not address.startswith("127.") and ":" not in address:
            return {"spark.driver.host": address}
    return {}


@contextmanager
def _running(
    conf: dict[str, str], own: SparkSettings, settings: Settings, archive: str | None
) -> Iterator[SparkSession]:
    _check_allocator(conf)
    store, seconds = spark_conf.node_memory(conf, settings).store, settings.cluster.start_timeout
    with ExitStack() as stack:
        uris = [f"{stack.enter_context(_served(archive))}#{_ENVIRONMENT}"] if archive else []
        start = partial(_build, store, uris)
        session = stack.enter_context(spark.start(start, conf, own, seconds=seconds))
        pod_wait.await_executors(session.sparkContext, settings)
        yield session


def _build(store_bytes: int, archives: list[str], conf: dict[str, str]) -> SparkSession:
    # The JVM first: it has read spark-defaults.conf, and holds the client.
    conf = {**_DEFAULTS, **spark.jvm_conf(), **conf}
    conf |= shared_memory_conf(conf, store_bytes) | driver_host_conf(conf)
    if archives:
        conf["spark.archives"] = ",".join(filter(None, [conf.get("spark.archives"), *archives]))
    with api.pods(conf) as pods:
        # This is also where a wrong address or account shows, before anything has been made.
        for pod in pods.named(socket.gethostname()):
            address = pod.get("status", {}).get("podIP")
            if address and probe.is_own_address(address):
                # The executors become this pod's, and so go with it even if it is killed.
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
            f"Under {key}={conf[key]} an executor's command line lacks its id, by which Ray's "
            "nodes are placed. Unset it."
        )


@contextmanager
def _served(archive: str) -> Iterator[str]:
    """The archive's URI, for as long as executors may come to fetch it."""
    if re.match(r"[a-z][a-z0-9+.-]*:/", archive):
        yield archive.partition("#")[0]
        return
    path = Path(archive).expanduser().absolute()
    if not os.path.isfile(path) and "#" in archive:  # a folder's name, as on YARN
        path = Path(archive.rpartition("#")[0]).expanduser().absolute()
    if not os.path.isfile(path):
        raise ContextError(
            f"penv_archive={archive!r} is not a file. Make one with conda-pack or venv-pack, or "
            "leave it out to use the image's Python."
        )
    # Under a plain name: Spark splits one at a comma, even an escaped one.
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
        return True  # On other storage it may have one. If not, Ray puts its store on disk.
    return bool(re.search(r"""(?m)^[^#\n]*mountPath["']?\s*:\s*["']?/dev/shm/?(?![\w./-])""", text))

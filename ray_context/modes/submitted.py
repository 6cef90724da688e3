"""A program that runs under spark-submit, in client mode or inside the cluster."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from pyspark.sql import SparkSession

from ray_context.environment import libraries
from ray_context.errors import ContextError
from ray_context.modes import spark_conf
from ray_context.modes.kubernetes import session as kubernetes
from ray_context.modes.yarn import queue_wait
from ray_context.settings import Settings
from ray_context.spark import session

_KEPT_FROM_THE_COMMAND = ("spark.master", "spark.submit.deployMode")
# spark-submit has acted on these before the program starts. Each has the separator of its entries.
_READ_AT_LAUNCH = {
    "spark.jars.packages": ",",
    "spark.driver.extraClassPath": os.pathsep,
    "spark.driver.extraLibraryPath": os.pathsep,
    "spark.driver.extraJavaOptions": None,
    "spark.driver.memory": None,
}
_OPTION_THAT_CHANGES_RESULTS = re.compile(
    r"-cp$|--?class-?path|-Xbootclasspath|-javaagent"
    r"|-D(java\.(class|library)\.path|user\.timezone|file\.encoding)="
)
_ARCHIVES = {"spark.archives", "spark.yarn.dist.archives"}


def is_submitted() -> bool:
    return "PYSPARK_GATEWAY_PORT" in os.environ


def start_spark(settings: Settings) -> AbstractContextManager[SparkSession]:
    """The command's settings stand. The arguments of a named mode fill in what it leaves out."""
    if not is_submitted():
        raise ContextError(
            f"cluster_mode={settings.mode!r} is for programs that spark-submit starts, unlike this "
            'one. Run it with spark-submit, or name the cluster: cluster_mode="yarn-client".'
        )
    given = session.jvm_conf()
    _check_nothing_is_dropped(given, settings)
    fixed = {*_KEPT_FROM_THE_COMMAND, *_READ_AT_LAUNCH}
    own = {k: v for k, v in settings.spark.conf.items() if k not in fixed}
    is_named = settings.mode not in (None, "spark-submit")
    if libraries.ALL_SUBMITTED in os.environ:
        conf = given  # the arguments are in it, with paths that hold in the cluster
    elif not is_named:
        conf = {**own, **given}
    elif given.get("spark.master", "local").partition("[")[0] == "local":
        raise ContextError(
            f"cluster_mode={settings.mode!r} asks for a cluster, and spark-submit was given none. "
            "Pass it --master, or run the program with python."
        )
    else:
        conf = {**spark_conf.from_settings(settings), **own, **given}
        if "spark.executor.memoryOverhead" not in {**own, **given}:
            del conf["spark.executor.memoryOverhead"]  # it has to follow the command's sizes
    master = conf.get("spark.master", "local")
    if master.partition("[")[0] == "local":
        conf = {**session.ON_LOOPBACK, **conf}
    if master.startswith("spark:") and is_named:
        cores = int(conf["spark.executor.instances"]) * int(conf["spark.executor.cores"])
        conf.setdefault("spark.cores.max", str(cores))
    if master.startswith(("yarn", "k8s:")):
        conf = {**conf, **spark_conf.overhead(conf, settings)}

    # In a container, the driver's own path to Python means nothing to the others.
    python = "python3" if master.startswith(("yarn", "k8s:")) else sys.executable
    python = settings.spark.python or os.environ.get("PYSPARK_PYTHON") or python
    rest = replace(settings.spark, conf={}, python=python, redirect_log=False)
    if master.startswith("k8s:"):
        return kubernetes.submitted(conf, rest, settings)
    if master == "yarn" and conf.get("spark.submit.deployMode") != "cluster":
        return session.start(partial(queue_wait.build, settings.cluster.start_timeout), conf, rest)
    return session.start(session.build, conf, rest)


def _check_nothing_is_dropped(given: Mapping[str, str], settings: Settings) -> None:
    """Refuses arguments that come too late to take effect, unless the command has set the same."""
    if libraries.ALL_SUBMITTED not in os.environ:  # otherwise the command was made from conf
        _check_launch_settings(given, settings.spark.conf)
    has_containers = given.get("spark.master", "").startswith(("yarn", "k8s:"))
    if settings.cluster.penv_archive and has_containers and not any(map(given.get, _ARCHIVES)):
        raise ContextError(
            "penv_archive is not shipped under spark-submit. Give spark-submit --archives "
            "ARCHIVE#environment --conf spark.pyspark.python=environment/bin/python."
        )


def _check_launch_settings(given: Mapping[str, str], conf: Mapping[str, str]) -> None:
    """Refuses to drop what decides the job's code or data, and warns of sizes and JVM tuning."""
    for key, separator in _READ_AT_LAUNCH.items():
        wanted, present = (
            {entry.strip() for entry in source.get(key, "").split(separator)} - {""}
            for source in (conf, given)
        )
        if not (dropped := wanted - present):
            continue
        message = (
            f"conf sets {key}, which spark-submit reads before the program starts, and the command "
            f"does not have that value. Give it to spark-submit instead: --conf {key}=..."
        )
        only_tunes = key in ("spark.driver.memory", "spark.driver.extraJavaOptions")
        if not only_tunes or any(map(_OPTION_THAT_CHANGES_RESULTS.match, dropped)):
            raise ContextError(message)
        warnings.warn(message, stacklevel=2)

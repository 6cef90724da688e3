"""A program that runs under spark-submit, in client mode or inside the cluster."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from pyspark.sql import SparkSession

from ray_context import libraries, spark
from ray_context.errors import ContextError
from ray_context.modes import common, kubernetes, yarn_queue
from ray_context.settings import Settings

_KEPT_FROM_THE_COMMAND = ("spark.master", "spark.submit.deployMode")
# spark-submit has acted on these before the program starts.
_READ_AT_LAUNCH = {
    *("spark.driver.memory", "spark.driver.extraClassPath", "spark.driver.extraJavaOptions"),
    *("spark.driver.extraLibraryPath", "spark.jars.packages"),
}
_ARCHIVES = {"spark.archives", "spark.yarn.dist.archives"}


def is_submitted() -> bool:
    return "PYSPARK_GATEWAY_PORT" in os.environ


def started(settings: Settings) -> AbstractContextManager[SparkSession]:
    """The command's settings stand. The arguments of a named mode fill in what it leaves out."""
    if not is_submitted():
        raise ContextError(
            f"cluster_mode={settings.mode!r} is for programs that spark-submit starts, unlike this "
            'one. Run it with spark-submit, or name the cluster: cluster_mode="yarn-client".'
        )
    given = spark.jvm_conf()
    _check_nothing_is_dropped(given, settings)
    own = {k: v for k, v in settings.spark.conf.items() if k not in _KEPT_FROM_THE_COMMAND}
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
        conf = {**common.conf(settings), **own, **given}
        if "spark.executor.memoryOverhead" not in {**own, **given}:
            del conf["spark.executor.memoryOverhead"]  # it has to follow the command's sizes
    master = conf.get("spark.master", "local")
    if master.partition("[")[0] == "local":
        conf = {**spark.ON_LOOPBACK, **conf}
    if master.startswith("spark:") and is_named:
        cores = int(conf["spark.executor.instances"]) * int(conf["spark.executor.cores"])
        conf.setdefault("spark.cores.max", str(cores))
    if master.startswith(("yarn", "k8s:")):
        conf = {**conf, **common.overhead(conf, settings)}

    # In a container, the driver's own path to Python means nothing to the others.
    python = "python3" if master.startswith(("yarn", "k8s:")) else sys.executable
    python = settings.spark.python or os.environ.get("PYSPARK_PYTHON") or python
    rest = replace(settings.spark, conf={}, python=python, redirect_log=False)
    if master.startswith("k8s:"):
        return kubernetes.submitted(conf, rest, settings)
    if master == "yarn" and conf.get("spark.submit.deployMode") != "cluster":
        return spark.started(partial(yarn_queue.build, settings.cluster.start_timeout), conf, rest)
    return spark.started(spark.build, conf, rest)


def _check_nothing_is_dropped(given: Mapping[str, str], settings: Settings) -> None:
    """Refuses arguments that come too late to take effect, unless the command has set the same."""
    if late := _READ_AT_LAUNCH & settings.spark.conf.keys() - given.keys():
        raise ContextError(
            f"conf sets {min(late)}, which spark-submit reads before the program starts. Give it "
            f"to spark-submit instead: --conf {min(late)}=..."
        )
    has_containers = given.get("spark.master", "").startswith(("yarn", "k8s:"))
    if settings.cluster.penv_archive and has_containers and not any(map(given.get, _ARCHIVES)):
        raise ContextError(
            "penv_archive is not shipped under spark-submit. Give spark-submit --archives "
            "ARCHIVE#environment --conf spark.pyspark.python=environment/bin/python."
        )

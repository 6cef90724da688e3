"""Hadoop's own client, in a small JVM that is there before Spark's and outlasts its failure."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from py4j.protocol import Py4JError, Py4JJavaError
from pyspark.java_gateway import launch_gateway

from ray_context.errors import ContextError
from ray_context.runtime.processes import ChildProcesses
from ray_context.settings import ClusterSettings
from ray_context.spark import properties

CONF_VARIABLES = ("HADOOP_CONF_DIR", "YARN_CONF_DIR")
_T = TypeVar("_T")
_JVM_SECONDS = 120
_ANSWER_SECONDS = 60
# What a JVM needs as it starts. With the rest, spark-submit would fetch the application's jars.
_FOR_THE_CLIENT = (
    "spark.hadoop.hadoop.security.auth",
    "spark.kerberos.",
    "spark.driver.extra",
)
_JAVA_OPTIONS = ("spark.driver.extraJavaOptions", "spark.driver.defaultJavaOptions")
# By default Hadoop tries a dead ResourceManager for a quarter of an hour.
_IMPATIENT = {
    "ipc.client.connect.max.retries": "1",
    "ipc.client.connect.max.retries.on.timeouts": "1",
    "yarn.resourcemanager.connect.max-wait.ms": "5000",
    "yarn.resourcemanager.connect.retry-interval.ms": "1000",
}


@dataclass(frozen=True)
class Hadoop:
    jvm: Any
    configuration: Any
    spark_conf: dict[str, str]  # spark-defaults.conf, with the user's settings laid over it

    def ask(self, call: Callable[[], _T], failure: str, remedy: str, longer_by: float = 0.0) -> _T:
        """What `call` gives, or a ContextError if Hadoop refuses it or does not answer."""
        seconds = _ANSWER_SECONDS + longer_by
        try:
            return _within(seconds, call)
        except TimeoutError:
            raise ContextError(f"{failure}: no answer in {seconds:.0f} s. {remedy}") from None
        except _Refusal as error:
            raise ContextError(f"{failure}: {error}\n{remedy}") from None

    def path(self, *parts: Any) -> Any:
        return self.jvm.org.apache.hadoop.fs.Path(*parts)

    def listed(self, key: str, *more: str) -> dict[str, str]:
        """A setting that is a list, with more in it than the user has put there."""
        return {key: ",".join(filter(None, [self.spark_conf.get(key), *more]))}


class _Refusal(Exception):
    """Java's message, without its stack."""


def environment(settings: ClusterSettings) -> dict[str, str]:
    """The variables by which a JVM finds the cluster."""
    remedy = (
        "Set HADOOP_CONF_DIR, or pass hadoop_conf=, to the folder that holds the cluster's "
        "core-site.xml and yarn-site.xml (often /etc/hadoop/conf)."
    )
    given = {name: settings.hadoop_conf or os.environ.get(name) for name in CONF_VARIABLES}
    env = {name: os.path.abspath(os.path.expanduser(to)) for name, to in given.items() if to}
    if not env:
        raise ContextError(f"YARN needs Hadoop's configuration, and none is named. {remedy}")
    if not any(os.path.isfile(Path(folder, "yarn-site.xml")) for folder in env.values()):
        folders = " or ".join(dict.fromkeys(env.values()))
        raise ContextError(f"There is no yarn-site.xml in {folders}. {remedy}")
    if settings.hadoop_user_name:
        env["HADOOP_USER_NAME"] = settings.hadoop_user_name
    return env


@contextmanager
def connected(env: Mapping[str, str], conf: Mapping[str, str]) -> Iterator[Hadoop]:
    """Started through spark-submit, so that it has Spark's class path, defaults and login."""
    own = {
        **{key: value for key, value in conf.items() if key.startswith(_FOR_THE_CLIENT)},
        **{key: _properties_in(key, conf, env["SPARK_HOME"]) for key in _JAVA_OPTIONS},
        "spark.master": "yarn",
        "spark.submit.deployMode": "client",
        "spark.driver.memory": "256m",
    }
    # In its own session, so that it is there to kill the application after a signal.
    options = {"stdout": subprocess.DEVNULL, "start_new_session": True}
    with closing(ChildProcesses()) as launch:
        env = short_lived(env) | properties.environment(launch.folder, own, env["SPARK_HOME"])
        try:
            with launch.starting(env, quiet=True), launch.ending_after(_JVM_SECONDS):
                gateway = launch_gateway(popen_kwargs=options)
        except Exception as error:
            raise ContextError(f"Spark did not start: {error}\n{launch.last_output()}") from error
        try:
            yield configured(gateway.jvm, conf)
        finally:
            gateway.close()
            gateway.proc.kill()
            gateway.proc.stdin.close()
            gateway.proc.wait()


def _properties_in(key: str, conf: Mapping[str, str], spark_home: str) -> str:
    """Its other options, such as agents, ports and heap sizes, are for the driver alone."""
    options = conf.get(key) or properties.default_of(key, spark_home)
    words = re.findall(r"""(?:"[^"]*"|'[^']*'|\S)+""", options)
    return " ".join(
        ["-Dorca.client=1", *(w for w in words if re.match(r"-D(?!com\.sun\.management)", w))]
    )


def short_lived(env: Mapping[str, str]) -> dict[str, str]:
    """For a JVM that does little but start, which the optimising compiler only slows."""
    options = f"-XX:TieredStopAtLevel=1 {os.environ.get('SPARK_SUBMIT_OPTS', '')}"
    return {**env, "SPARK_SUBMIT_OPTS": options}


def say(line: str) -> None:
    """Tells the user what a long wait is for."""
    print(f"orca: {line}", file=sys.stderr, flush=True)


def configured(jvm: Any, conf: Mapping[str, str]) -> Hadoop:
    defaults = {pair._1(): pair._2() for pair in jvm.org.apache.spark.SparkConf().getAll()}
    spark_conf = {**defaults, **conf}
    try:
        configuration = jvm.org.apache.hadoop.yarn.conf.YarnConfiguration()
        for key, value in spark_conf.items():
            if key.startswith("spark.hadoop."):
                configuration.set(key.removeprefix("spark.hadoop."), value)
        for key, value in _IMPATIENT.items():
            configuration.set(key, value)
    except Py4JError as error:
        raise ContextError(f"Hadoop's configuration cannot be read: {_cause(error)}") from None
    return Hadoop(jvm, configuration, spark_conf)


def _cause(error: Py4JError) -> str:
    text = error.java_exception.toString() if isinstance(error, Py4JJavaError) else str(error)
    return text.partition("\n\tat ")[0].strip()


def _within(seconds: float, call: Callable[[], _T]) -> _T:
    """In a thread, which has a connection of its own that Ctrl-C cannot break off."""
    outcome: Future[_T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Py4JError as error:
            outcome.set_exception(_Refusal(_cause(error)))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result(seconds)

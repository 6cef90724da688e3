"""Runs Hadoop's own client in a small JVM, which starts before Spark's and survives its failure."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from py4j.protocol import Py4JError, Py4JJavaError
from pyspark.java_gateway import launch_gateway

from ray_context import background
from ray_context.errors import ContextError
from ray_context.runtime.processes import ChildProcesses
from ray_context.settings import ClusterSettings
from ray_context.spark import properties

CONF_VARIABLES = ("HADOOP_CONF_DIR", "YARN_CONF_DIR")
_T = TypeVar("_T")
_JVM_SECONDS = 120
_ANSWER_SECONDS = 60
# The settings that the client's JVM needs. With the rest, spark-submit would fetch the job's jars.
_CLIENT_SETTINGS = (
    "spark.hadoop.hadoop.security.auth",
    "spark.kerberos.",
    "spark.driver.extra",
)
_JAVA_OPTIONS = ("spark.driver.extraJavaOptions", "spark.driver.defaultJavaOptions")
# By default Hadoop tries a dead ResourceManager for a quarter of an hour.
_SHORT_RETRIES = {
    "ipc.client.connect.max.retries": "1",
    "ipc.client.connect.max.retries.on.timeouts": "1",
    "yarn.resourcemanager.connect.max-wait.ms": "5000",
    "yarn.resourcemanager.connect.retry-interval.ms": "1000",
}


@dataclass(frozen=True)
class Hadoop:
    """A JVM with Hadoop's classes, and the cluster's configuration in it."""

    jvm: Any
    configuration: Any
    spark_conf: dict[str, str]  # spark-defaults.conf, overridden by the user's settings

    def request(
        self, call: Callable[[], _T], failure: str, remedy: str, extra_seconds: float = 0.0
    ) -> _T:
        """Returns the result of `call`. Raises ContextError if Hadoop fails or does not answer.

        The call runs on another thread, whose connection to the JVM Ctrl-C cannot break.
        """

        def call_and_explain() -> _T:
            try:
                return call()
            except Py4JError as error:
                raise ContextError(f"{failure}: {_cause(error)}\n{remedy}") from None

        seconds = _ANSWER_SECONDS + extra_seconds
        try:
            return background.submit(call_and_explain).result(seconds)
        except TimeoutError:
            raise ContextError(f"{failure}: no answer in {seconds:.0f} s. {remedy}") from None

    def path(self, *parts: Any) -> Any:
        return self.jvm.org.apache.hadoop.fs.Path(*parts)

    def append_to_setting(self, key: str, *more: str) -> dict[str, str]:
        """Returns the comma-separated setting `key`, with `more` after the user's own entries."""
        return {key: ",".join(filter(None, [self.spark_conf.get(key), *more]))}


def environment(settings: ClusterSettings) -> dict[str, str]:
    """Returns the environment variables by which a JVM finds the cluster."""
    remedy = (
        "Set HADOOP_CONF_DIR, or pass hadoop_conf=, to the folder that holds the cluster's "
        "core-site.xml and yarn-site.xml (often /etc/hadoop/conf)."
    )
    named = {name: settings.hadoop_conf or os.environ.get(name) for name in CONF_VARIABLES}
    env = {
        name: os.path.abspath(os.path.expanduser(folder))
        for name, folder in named.items()
        if folder
    }
    if not env:
        raise ContextError(
            "YARN needs Hadoop's configuration, and none is named by the environment or the "
            f"arguments. {remedy}"
        )
    if not any(os.path.isfile(Path(folder, "yarn-site.xml")) for folder in env.values()):
        folders = " or ".join(dict.fromkeys(env.values()))
        raise ContextError(f"There is no yarn-site.xml in {folders}. {remedy}")
    if settings.hadoop_user_name:
        env["HADOOP_USER_NAME"] = settings.hadoop_user_name
    return env


@contextmanager
def connect(env: Mapping[str, str], conf: Mapping[str, str]) -> Iterator[Hadoop]:
    """Starts the client's JVM through spark-submit, for Spark's class path, defaults and login."""
    client_conf = {
        **{key: value for key, value in conf.items() if key.startswith(_CLIENT_SETTINGS)},
        **{key: system_properties(key, conf, env["SPARK_HOME"]) for key in _JAVA_OPTIONS},
        "spark.master": "yarn",
        "spark.submit.deployMode": "client",
        "spark.driver.memory": "256m",
    }
    # It gets its own session, so that it survives a signal and can still kill the application.
    options = {"stdout": subprocess.DEVNULL, "start_new_session": True}
    with closing(ChildProcesses()) as processes:
        env = short_lived(env) | properties.environment(
            processes.folder, client_conf, env["SPARK_HOME"]
        )
        try:
            with processes.starting(env, quiet=True), processes.killing_after(_JVM_SECONDS):
                gateway = launch_gateway(popen_kwargs=options)
        except Exception as error:
            raise ContextError(
                f"Spark did not start: {error}\n{processes.last_output()}"
            ) from error
        try:
            yield configured(gateway.jvm, conf)
        finally:
            gateway.close()
            gateway.proc.kill()
            gateway.proc.stdin.close()
            gateway.proc.wait()


def system_properties(key: str, conf: Mapping[str, str], spark_home: str) -> str:
    """Returns the -D options in the Java options `key`.

    The other options, such as agents, ports and heap sizes, are meant for the driver alone.
    """
    options = conf.get(key) or properties.default_of(key, spark_home)
    words = re.findall(r"""(?:"[^"]*"|'[^']*'|\S)+""", options)
    return " ".join(
        ["-Dorca.client=1", *(w for w in words if re.match(r"-D(?!com\.sun\.management)", w))]
    )


def short_lived(env: Mapping[str, str]) -> dict[str, str]:
    """Returns `env` for a JVM that does little but start, which the optimizing compiler slows."""
    options = f"-XX:TieredStopAtLevel=1 {os.environ.get('SPARK_SUBMIT_OPTS', '')}"
    return {**env, "SPARK_SUBMIT_OPTS": options}


def say(line: str) -> None:
    """Tells the user what a long wait is for."""
    print(f"orca: {line}", file=sys.stderr, flush=True)


def configured(jvm: Any, conf: Mapping[str, str]) -> Hadoop:
    """Loads the cluster's configuration in `jvm`, with the `spark.hadoop.*` settings applied."""
    defaults = {pair._1(): pair._2() for pair in jvm.org.apache.spark.SparkConf().getAll()}
    spark_conf = {**defaults, **conf}
    try:
        configuration = jvm.org.apache.hadoop.yarn.conf.YarnConfiguration()
        for key, value in spark_conf.items():
            if key.startswith("spark.hadoop."):
                configuration.set(key.removeprefix("spark.hadoop."), value)
        for key, value in _SHORT_RETRIES.items():
            configuration.set(key, value)
    except Py4JError as error:
        raise ContextError(
            f"Hadoop's configuration cannot be read: {_cause(error)}\nCheck the XML files in the "
            "folder that HADOOP_CONF_DIR or hadoop_conf= names."
        ) from None
    return Hadoop(jvm, configuration, spark_conf)


def _cause(error: Py4JError) -> str:
    """Returns Java's message without its stack trace. - -"""
    text = error.java_exception.toString() if isinstance(error, Py4JJavaError) else str(error)
    return text.partition("\n\tat ")[0].strip()

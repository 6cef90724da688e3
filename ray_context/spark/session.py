"""Starts a local Spark or joins a live one. What it starts, it ends, down to the JVM."""

from __future__ import annotations

import os
import re
import secrets
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from py4j.protocol import Py4JError, Py4JJavaError
from pyspark import SparkConf, SparkContext, SparkFiles
from pyspark.sql import SparkSession

from ray_context.environment import libraries, versions
from ray_context.errors import ContextError
from ray_context.runtime.processes import ChildProcesses
from ray_context.settings import Console, SparkSettings
from ray_context.spark import jvm as spark_jvm
from ray_context.spark import properties

SPARK_CONNECT_ERROR = (
    "Spark Connect is not supported: Ray has to run beside Spark's own driver. Use a classic "
    "session: unset SPARK_REMOTE, and build it with .master(...) instead of .remote(...)."
)
ON_LOOPBACK = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}
_TASK_ATTEMPTS = "4"  # Spark's default on a cluster
_DEAD_PYTHON_WORKER = re.compile(r"Python worker exited unexpectedly|java\.net\.SocketException")
_T = TypeVar("_T")


def live_context() -> SparkContext | None:
    return SparkContext._active_spark_context


def is_running(session: SparkSession) -> bool:
    return session.sparkContext is live_context()


def is_local(sc: SparkContext) -> bool:
    return str(sc.master).partition("[")[0] == "local"


def local_cores(sc: SparkContext) -> int:
    threads = str(sc.master).partition("[")[2].rstrip("]").split(",")[0].strip() or "1"
    return int(jvm().Runtime.getRuntime().availableProcessors() if threads == "*" else threads)


def jvm() -> Any:
    """py4j's view of the driver's JVM, or None. pyspark has no public name for it."""
    return SparkContext._jvm


def start_local(cores: int, settings: SparkSettings) -> AbstractContextManager[SparkSession]:
    # A local master ignores this setting, and tries each task once unless its name has a number.
    attempts = settings.conf.get("spark.task.maxFailures", _TASK_ATTEMPTS)
    conf = {
        "spark.master": f"local[{cores},{attempts}]",
        "spark.app.name": "orca",
        "spark.driver.memory": f"{settings.memory >> 20}m",
        **ON_LOOPBACK,
    }
    return start(build, conf, settings)


def jvm_conf() -> dict[str, str]:
    """Starts or joins the JVM, and returns the settings that spark-submit has given it."""
    SparkContext._ensure_initialized()
    return dict(SparkConf().getAll())


def build(conf: dict[str, Any]) -> SparkSession:
    """Makes the session. The JVM starts first, so that `conf` stays off its command line."""
    conf = {**authentication({**jvm_conf(), **conf}), **conf}
    return SparkSession.builder.config(map=conf).getOrCreate()


def authentication(conf: Mapping[str, str]) -> dict[str, str]:
    """The settings that make Spark's processes check a secret, where Spark can hand one out.

    A standalone master and an external shuffle service must have been started with the same
    choice, so there it is the administrator's to make.
    """
    master = conf.get("spark.master", "local")
    has_service = conf.get("spark.shuffle.service.enabled", "").strip().lower() == "true"
    if "spark.authenticate" in conf:
        return {}
    if master.startswith("local-cluster"):  # whose master and workers run in the driver's JVM
        return {"spark.authenticate": "true", "spark.authenticate.secret": secrets.token_hex(32)}
    if master.startswith("local") or (master.startswith(("yarn", "k8s:")) and not has_service):
        return {"spark.authenticate": "true"}  # Spark makes the secret itself
    return {}


def retry_after_dead_workers(sc: SparkContext, job: Callable[[], _T]) -> _T:
    """Runs a Spark job, and in local mode runs it again if it met Python workers that had died.

    Spark 3.5 keeps an idle Python worker for each core, and finds that one is dead only when a task
    fails on it. A job of few tasks can use up its attempts before it has got past them all.
    """
    found = re.fullmatch(r"local\[.+,\s*(\d+)\]", str(sc.master))
    for _ in range(local_cores(sc) // int(found[1] if found else 1) if is_local(sc) else 0):
        try:
            return job()
        except Py4JJavaError as error:
            # The first line has the last failure of the task, and none of its stack.
            failure = str(error.java_exception.getMessage()).partition("\n")[0]
            if not _DEAD_PYTHON_WORKER.search(failure):
                raise
    return job()


@contextmanager
def start(
    build: Callable[[dict[str, Any]], SparkSession],
    conf: dict[str, str],
    settings: SparkSettings,
    stop: Callable[[SparkSession], None] = SparkSession.stop,
    *,
    env: Mapping[str, str] | None = None,
    seconds: float | None = None,
) -> Iterator[SparkSession]:
    """The session that `start` makes from `conf`, with the user's settings laid over that.

    Its JVM inherits `env`, and is killed if `start` takes longer than `seconds`.
    """
    if "SPARK_REMOTE" in os.environ or "SPARK_CONNECT_MODE_ENABLED" in os.environ:
        raise ContextError(SPARK_CONNECT_ERROR)
    python = settings.python or os.environ.get("PYSPARK_PYTHON") or sys.executable
    env = {**versions.checked_spark_environment(), "PYSPARK_PYTHON": str(python), **(env or {})}
    progress = {"spark.ui.showConsoleProgress": str(Console.log_output).lower()}
    conf = {**progress, **conf, **settings.conf}
    is_new_jvm = jvm() is None and "PYSPARK_GATEWAY_PORT" not in os.environ
    if conf.get("spark.driver.bindAddress") == "127.0.0.1" and "SPARK_LOCAL_IP" not in os.environ:
        # The web UI listens on every interface unless its JVM was started with this variable.
        env["SPARK_LOCAL_IP"] = "127.0.0.1"
        if not is_new_jvm:
            conf.setdefault("spark.ui.enabled", "false")
    with ExitStack() as stack:
        launch = stack.enter_context(closing(ChildProcesses()))
        if is_new_jvm:
            env |= properties.environment(launch.folder, conf, env["SPARK_HOME"])
            stack.callback(_end_jvm, launch)
        try:
            with launch.starting(env, quiet=settings.quiet), launch.ending_after(seconds):
                session = build(conf)
        except ContextError:
            raise
        except Exception as error:
            cause = f": {error}"
            if launch.timed_out:
                cause = f" in {seconds:g} s. If the cluster is only slow, raise start_timeout."
            raise ContextError(f"Spark did not start{cause}\n{launch.last_output()}") from error
        stack.callback(_stop_session, session, stop)
        spark_jvm.explain_its_end(launch.last_output)
        session.sparkContext.setLogLevel(settings.log_level)
        yield session


@contextmanager
def join(sc: SparkContext, python: str | None, *, on_this_machine: bool) -> Iterator[SparkSession]:
    """The session of a context that the user started, and will stop."""
    spark_jvm.explain_its_end()
    release = jvm().System.getProperty("java.version")
    versions.check_java_release(release, versions.require("pyspark").__version__, "Spark's own")
    theirs = sc.pythonExec
    if python is not None:
        sc.pythonExec = str(python)
    elif on_this_machine and theirs == "python3":
        # pyspark's default, which outside an activated environment is some other Python.
        sc.pythonExec = sys.executable
    try:
        yield SparkSession.builder.getOrCreate()
    finally:
        sc.pythonExec = theirs


def ship_libraries(sc: SparkContext, paths: Sequence[Path]) -> None:
    """Makes the modules of `extra_python_lib` importable in Spark's Python workers."""
    if paths:
        # In Spark's own folder: every later task fails if the file goes before the session does.
        folder = Path(tempfile.mkdtemp(dir=SparkFiles.getRootDirectory()))
        sc.addPyFile(libraries.archive(paths, folder))


def _stop_session(session: SparkSession, stop: Callable[[SparkSession], None]) -> None:
    if live_context() in (None, session.sparkContext):
        try:
            stop(session)
        except (Py4JError, OSError):  # the JVM has died
            spark_jvm.forget_session()


def _end_jvm(launch: ChildProcesses) -> None:
    if live_context() is None:
        spark_jvm.end()
    else:  # the user has started a session of their own in it
        launch.spare()

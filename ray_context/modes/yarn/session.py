"""Starts Spark on YARN, with the driver here (yarn-client) or in a container (yarn-cluster)."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace

from pyspark.sql import SparkSession

from ray_context.environment import versions
from ray_context.errors import ContextError
from ray_context.modes import spark_conf
from ray_context.modes.yarn import cluster_mode, containers
from ray_context.modes.yarn import hadoop as yarn_hadoop
from ray_context.modes.yarn.application import Application
from ray_context.modes.yarn.shipping import PYTHON, ApplicationFiles
from ray_context.modes.yarn.staging import STAGING, StagingFolder
from ray_context.settings import Settings
from ray_context.spark import session as spark


@contextmanager
def start_spark(settings: Settings) -> Iterator[SparkSession]:
    """Starts the application, and kills it on exit if it is still running.

    In yarn-cluster mode this never yields. The whole script runs again in the cluster, and this
    process exits with the application's outcome.
    """
    is_client = settings.mode == "yarn-client"
    env = yarn_hadoop.environment(settings.cluster)
    if is_client:
        _check_no_other_jvm(env)
    conf = _conf(settings, is_client)
    files = ApplicationFiles(settings)
    env |= versions.checked_spark_environment()
    with ExitStack() as stack:
        hadoop = stack.enter_context(yarn_hadoop.connect(env, conf))
        application = Application(hadoop)
        containers.check_fit(conf, *application.largest_container())
        staging = stack.enter_context(closing(StagingFolder(hadoop, application.tag)))
        conf |= files.conf(hadoop, staging, env["SPARK_HOME"])
        # Spark removes its own staging folder only if the application has got to run.
        conf |= {**application.conf(), STAGING: staging.run_folder}
        staging.prune(before=application.oldest_start())
        stack.callback(application.end)
        if not is_client:
            cluster_mode.submit(hadoop, staging, conf, env, settings)
            report = cluster_mode.follow(application, staging, settings.cluster.start_timeout)
            sys.exit(0 if report.outcome == "SUCCEEDED" else f"orca: {report.explanation()}")
        session = stack.enter_context(_client_session(application, conf, env, settings))
        yield session


def _conf(settings: Settings, is_client: bool) -> dict[str, str]:
    conf = {
        "spark.yarn.maxAppAttempts": "1",  # YARN would run a failed job a second time
        # We wait for the executors ourselves, so that we can say why they do not come.
        "spark.scheduler.minRegisteredResourcesRatio": "0",
        **spark_conf.from_settings(settings),
        "spark.master": "yarn",
        "spark.submit.deployMode": "client" if is_client else "cluster",
    }
    if is_client:
        return conf
    name = settings.spark.conf.get("spark.app.name", cluster_mode.script().name)
    return {**containers.driver_overhead(conf, settings), **conf, "spark.app.name": name}


@contextmanager
def _client_session(
    application: Application, conf: dict[str, str], env: Mapping[str, str], settings: Settings
) -> Iterator[SparkSession]:
    spark_settings = replace(settings.spark, conf={}, python=conf[PYTHON])
    starting = spark.start(
        spark.build, conf, spark_settings, env=env, seconds=settings.cluster.start_timeout
    )
    with ExitStack() as stack:
        try:
            session = stack.enter_context(starting)
        except ContextError as error:
            report = None
            with suppress(ContextError):
                report = application.report()
            if report is None:
                raise
            raise ContextError(f"Spark did not start on YARN. {report.explanation()}") from error
        stack.callback(application.allow_to_finish)
        yield session


def _check_no_other_jvm(env: Mapping[str, str]) -> None:
    """Refuses the JVM of a stopped session, which pyspark would reuse, if its variables differ."""
    jvm = spark.jvm()
    if jvm is not None and any(jvm.System.getenv(name) != value for name, value in env.items()):
        raise ContextError(
            "An earlier Spark session of this process has left a JVM with another Hadoop "
            "configuration or user. Restart Python, and call init_orca_context first."
        )

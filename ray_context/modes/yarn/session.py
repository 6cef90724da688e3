"""Spark on YARN, with the driver here (yarn-client) or in a container (yarn-cluster)."""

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
from ray_context.modes.yarn.shipping import PYTHON, Shipment
from ray_context.modes.yarn.staging import STAGING, Store
from ray_context.settings import Settings
from ray_context.spark import session as spark


@contextmanager
def start_spark(settings: Settings) -> Iterator[SparkSession]:
    """In yarn-cluster mode the rest of the program runs elsewhere, so this exits when that has."""
    is_client = settings.mode == "yarn-client"
    env = yarn_hadoop.environment(settings.cluster)
    if is_client:
        _check_no_other_jvm(env)
    conf = _conf(settings, is_client)
    shipment = Shipment(settings)
    env |= versions.checked_spark_environment()
    with ExitStack() as stack:
        hadoop = stack.enter_context(yarn_hadoop.connected(env, conf))
        application = Application(hadoop)
        containers.check_fit(conf, *application.largest_container())
        store = stack.enter_context(closing(Store(hadoop, application.tag)))
        conf |= shipment.conf(hadoop, store, env["SPARK_HOME"])
        # Spark removes its own staging folder only if the application has got to run.
        conf |= {**application.conf(), STAGING: store.run_folder}
        store.prune(before=application.oldest_start())
        stack.callback(application.end)
        if not is_client:
            cluster_mode.submit(hadoop, store, conf, env, settings)
            report = cluster_mode.follow(application, store, settings.cluster.start_timeout)
            sys.exit(0 if report.outcome == "SUCCEEDED" else f"orca: {report.explanation()}")
        session = stack.enter_context(_client(application, conf, env, settings))
        yield session


def _conf(settings: Settings, is_client: bool) -> dict[str, str]:
    conf = {
        "spark.yarn.maxAppAttempts": "1",  # YARN would run a failed job a second time
        # The context waits for the executors itself, and says why they do not come.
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
def _client(
    application: Application, conf: dict[str, str], env: Mapping[str, str], settings: Settings
) -> Iterator[SparkSession]:
    own = replace(settings.spark, conf={}, python=conf[PYTHON])
    starting = spark.start(spark.build, conf, own, env=env, seconds=settings.cluster.start_timeout)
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
    """pyspark keeps the JVM of a session that the user has stopped, and would use it again."""
    jvm = spark.jvm()
    if jvm is not None and any(jvm.System.getenv(name) != value for name, value in env.items()):
        raise ContextError(
            "An earlier Spark session of this process has left a JVM with another Hadoop "
            "configuration or user. Restart Python, and call init_orca_context first."
        )

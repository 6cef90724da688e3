"""The Spark that every contender starts from: the same cores, heap and settings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from benchmarks.workloads import WORKERS, parts
from orca import init_orca_context, stop_orca_context

_HEAP = "4g"
_SHARED = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
# What raydp documents for Java 17.
_OPENED = (
    "java.io java.lang java.lang.invoke java.math java.net java.nio java.text java.util "
    "java.util.concurrent java.util.concurrent.atomic sun.nio.ch sun.nio.cs sun.security.action "
    "sun.util.calendar"
)


@contextmanager
def plain() -> Iterator[SparkSession]:
    own = {"spark.driver.memory": _HEAP, "spark.driver.host": "127.0.0.1"}
    builder = SparkSession.builder.master(f"local[{WORKERS}]").config(map={**_SHARED, **own})
    with builder.getOrCreate() as spark:
        yield spark


@contextmanager
def with_orca(**settings: Any) -> Iterator[SparkSession]:
    """The plain session, joined by orca. Ray starts when orca first needs it."""
    with plain() as spark:
        init_orca_context(runtime="spark", **settings)
        try:
            yield spark
        finally:
            stop_orca_context()


@contextmanager
def on_ray() -> Iterator[SparkSession]:
    """Starts raydp's session. Its executor leaves all of Ray's CPUs to the workers."""
    ray, raydp = import_module("ray"), import_module("raydp")  # only these contenders need raydp
    opens = " ".join(f"--add-opens=java.base/{name}=ALL-UNNAMED" for name in _OPENED.split())
    own = {
        "spark.ray.raydp_spark_executor.actor.resource.cpu": "0",
        **{
            f"spark.{jvm}.extraJavaOptions": f"-XX:+IgnoreUnrecognizedVMOptions {opens}"
            for jvm in ("executor", "driver", "ray.raydp_app_master")
        },
    }
    with ExitStack() as stack:
        ray.init("local", num_cpus=WORKERS, include_dashboard=False)
        stack.callback(ray.shutdown)
        spark = raydp.init_spark("benchmark", 1, WORKERS, _HEAP, configs={**_SHARED, **own})
        stack.callback(raydp.stop_spark)
        yield spark


def read(spark: SparkSession, folder: Path, files: int | None = None) -> DataFrame:
    """Reading the schema runs a job, so Spark's executor is up when this returns."""
    return spark.read.parquet(*map(str, parts(folder)[:files]))

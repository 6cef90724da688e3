"""The old ways to start Spark and Ray, and the old helpers that need no framework."""

# ruff: noqa: E402
from ray_context.environment import extras

extras.require("Running on Spark and Ray", "pyspark", "ray")

import copy
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from orca.common import OrcaContext, init_orca_context
from orca.data import SparkXShards, storage
from ray_context.context import RayContext, active_context

_SUMMED = ("num_samples", "val_num_samples")


def init_spark_on_local(
    cores: int | str = 2,
    conf: Mapping[str, Any] | None = None,
    python_location: str | None = None,
    spark_log_level: str = "WARN",
    redirect_spark_log: bool = True,
) -> Any:
    """Starts a local Spark, as `init_orca_context(cluster_mode="local")` does."""
    settings: dict[str, Any] = {"conf": conf, "python_location": python_location}
    settings |= {"spark_log_level": spark_log_level, "redirect_spark_log": redirect_spark_log}
    return init_orca_context("local", "spark", cores, **settings)  # type: ignore[arg-type]


def init_nncontext(
    conf: Any = None, spark_log_level: str = "WARN", redirect_spark_log: bool = True
) -> Any:
    """Returns the running SparkContext, or a new one. `conf` is a name, a dict or a SparkConf."""
    if active_context() is not None:
        return OrcaContext.get_spark_context()
    if isinstance(conf, str):
        conf = {"spark.app.name": conf}
    conf = dict(conf.getAll() if hasattr(conf, "getAll") else conf or {})
    logs: Any = {"spark_log_level": spark_log_level, "redirect_spark_log": redirect_spark_log}
    return init_orca_context(conf=conf, **logs)


class RayOnSparkContext(RayContext):
    """A `RayContext(runtime="spark")` that takes the SparkContext as its first argument."""

    def __init__(self, sc: Any = None, **kwargs: Any) -> None:
        super().__init__("spark", sc=sc, **kwargs)

    def purge(self) -> None:
        """Calls `stop`, which already leaves none of Ray's processes running."""
        self.stop()


def spark_df_to_pd_sparkxshards(df: Any) -> SparkXShards:
    """Returns a Spark DataFrame's rows as XShards of pandas frames."""
    from orca.data._shards.spark_dataframe import from_spark_df  # This loads pyspark.

    return SparkXShards(from_spark_df(df))


def is_local_path(path: Any) -> bool:
    return storage.resolve(path).is_local


def process_stats(worker_stats: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Merges the workers' statistics from `reduce_results=False` into one dict.

    Counts of rows are added up, and other numbers are averaged with those counts as weights.
    """
    result: Any = copy.copy(worker_stats[0])
    for name, first in worker_stats[0].items():
        values = [stats[name] for stats in worker_stats if name in stats]
        count = "val_num_samples" if name.startswith("val_") else "num_samples"
        rows = [s.get(count, s.get("num_samples", 1)) for s in worker_stats if name in s]
        if name in _SUMMED:
            result[name] = sum(values)
        elif isinstance(first, Mapping):
            result[name] = process_stats(values)
        elif isinstance(first, Real) and len(set(values)) > 1 and sum(rows):
            result[name] = sum(v * n for v, n in zip(values, rows, strict=True) if n) / sum(rows)
    return result

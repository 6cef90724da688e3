"""DataFrame to blocks, beside Spark's own trip through Arrow and raydp's conversion.

orca and the counting take turns in one session, so that one JVM serves both. raydp needs a session
of its own, which follows. Each first converts a quarter of the rows, off the clock.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import psutil
import ray.data
from pyspark.sql import DataFrame, SparkSession

from benchmarks import sessions
from benchmarks.apart import apart
from benchmarks.checks import check_rows
from benchmarks.contenders.counting import count
from benchmarks.figures import Figures, Measure
from benchmarks.options import Options, Size
from benchmarks.targets import CONVERSION, COUNTING, ORCA, RAYDP
from benchmarks.turns import alternate
from benchmarks.workloads import FILES, TABULAR, WORKERS
from orca.data import to_blocks

IDLE_RAY = Measure("What the idle Ray takes from the counting", "% of the cores")


def run(options: Options, folder: Path) -> Figures:
    size = options.size(TABULAR.rows)
    rows = TABULAR.write(folder, size.rows)
    figures = apart(_on_plain_spark, rows, size)
    return figures if RAYDP in options.without else figures.update(apart(_on_raydp, rows, size))


def _on_plain_spark(folder: Path, size: Size) -> Figures:
    with sessions.with_orca() as spark:
        ours = _warmed(ORCA, lambda df: to_blocks(df).num_rows, spark, folder, size)
        counting = _warmed(COUNTING, count, spark, folder, size)
        return alternate({COUNTING: partial(_beside_ray, counting), ORCA: ours}, size.rounds)


def _on_raydp(folder: Path, size: Size) -> Figures:
    release = import_module("raydp.spark.dataset").release_spark_recoverable
    with sessions.on_ray() as spark:
        turn = _warmed(
            RAYDP, lambda df: ray.data.from_spark(df).count(), spark, folder, size, release
        )
        return alternate({RAYDP: turn}, size.rounds)


def _warmed(
    name: str,
    convert: Callable[[DataFrame], int],
    spark: SparkSession,
    folder: Path,
    size: Size,
    release: Callable[[DataFrame], None] = lambda df: None,
) -> Callable[[], Figures]:
    """Warms a contender up and returns its turn. `convert` returns how many rows arrived."""
    convert(some := sessions.read(spark, folder, FILES // 4))
    release(some)

    def turn() -> Figures:
        df = sessions.read(spark, folder)
        began = time.perf_counter()
        rows = convert(df)
        seconds = time.perf_counter() - began
        release(df)
        check_rows(name, rows, size.rows)
        return Figures().add(CONVERSION, name, seconds)

    return turn


def _beside_ray(turn: Callable[[], Figures]) -> Figures:
    """Reports Ray's CPU time beside the turn, since Ray stays up between turns to remain warm."""
    began, before = time.perf_counter(), _ray_cpu_seconds()
    figures = turn()
    spent = sum(now - before.get(pid, 0) for pid, now in _ray_cpu_seconds().items())
    return figures.add(IDLE_RAY, COUNTING, 100 * spent / WORKERS / (time.perf_counter() - began))


def _ray_cpu_seconds() -> dict[int, float]:
    """Returns the CPU time of each descendant process, except Spark's JVM and its workers."""
    seconds = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if all(each.name() != "java" for each in (process, *process.parents())):
                seconds[process.pid] = sum(process.cpu_times()[:2])
    return seconds

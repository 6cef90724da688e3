"""Runs a reading in Spark: cuts the files, agrees on the columns' types, and makes the shards.

A task gives bad input back as a value. Raised, it would be retried and logged with a Java trace.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from learn.errors import DataError, InputError
from orca.common import OrcaContext
from orca.data._storage.task_access import TaskAccess
from orca.data.pandas._files import File, check_is_here
from orca.data.pandas._format import Limit, Piece
from orca.data.pandas._parquet import Parquet
from orca.data.pandas._reading import Reading
from orca.data.shard import SparkXShards

if TYPE_CHECKING:
    from pyspark import RDD, SparkContext

_SMALLEST, _LARGEST = 4 << 20, 32 << 20  # of a piece, in bytes
_WHOLE_FILE = 256 << 20  # beyond this the "pandas" backend cuts a file too


def run(reading: Reading) -> SparkXShards:
    sc = OrcaContext.get_spark_context()
    # These load pyspark, which importing a reader must not.
    from pyspark import StorageLevel

    from orca.data.pandas import _by_spark

    form, files = reading.format, reading.files
    if isinstance(form, Parquet) and reading.spark_options:
        return _by_spark.parquet(reading)
    with ExitStack() as held:
        cut = _cut(sc, reading).persist(StorageLevel.DISK_ONLY)
        held.callback(cut.unpersist)
        found = _collected(cut, lambda item: (item[0], item[1].rows, item[1].outline))
        if isinstance(form, Parquet):
            form.check({files[number]: outline for (number, _), _, outline in found})
            if any(outline.has_spark_types for _, _, outline in found):
                return _by_spark.parquet(reading)
        keys = [key for key, rows, _ in found if rows] or [found[0][0]]
        pieces = _one_in_each_partition(cut, keys)
        if reading.spark_options:
            return _by_spark.text(reading, pieces)
        plan = reading.plan(_collected(pieces, reading.survey))
        frames = pieces.map(partial(_tried, partial(reading.shard, plan=plan)))
        shards = SparkXShards(frames, transient=True).cache()
        try:
            _collected(shards.rdd, lambda frame: None)
        except BaseException:
            shards.uncache()
            raise
        return shards


def _cut(sc: SparkContext, reading: Reading) -> RDD:
    """The pieces, each under its file's number and its own. One task reads a whole file."""
    files, form = reading.files, reading.format
    size: float = _WHOLE_FILE
    if OrcaContext.pandas_read_backend == "spark":
        size = min(max(sum(f.size for f in files) / sc.defaultParallelism, _SMALLEST), _LARGEST)
    limit = Limit(size, OrcaContext._shard_size or float("inf"))
    access = TaskAccess(file.location for file in files)

    def pieces(numbered: tuple[int, File]) -> Iterator[Any]:
        number, file = numbered
        try:
            with access.activate(file.location):
                check_is_here(file)
                for place, piece in enumerate(form.cut(file, limit)):
                    yield (number, place), piece
        except InputError as error:
            yield error
        except OSError as error:
            yield DataError(f"An executor cannot read {file}: {error}.")

    return sc.parallelize(list(enumerate(files)), len(files)).flatMap(pieces)


def _one_in_each_partition(cut: RDD, keys: list[tuple[int, int]]) -> RDD[Piece]:
    places = {key: place for place, key in enumerate(keys)}
    kept = cut.filter(lambda item: item[0] in places)
    if keys != [(number, 0) for number in range(cut.getNumPartitions())]:
        kept = kept.partitionBy(len(keys), places.__getitem__)
    return kept.values()


def _collected(rdd: RDD, step: Callable[[Any], Any]) -> list[Any]:
    results = rdd.map(partial(_tried, step)).collect()
    for result in results:
        if isinstance(result, InputError):
            raise result
    return results


def _tried(step: Callable[[Any], Any], item: Any) -> Any:
    try:
        return item if isinstance(item, InputError) else step(item)
    except InputError as error:
        return error

"""Runs a read in Spark.

1. One task for each file parses it into chunks, which Spark caches.
2. The driver collects each chunk's column statistics, and settles one schema for all of them.
3. If a file has several chunks, a shuffle gives each its own partition.
4. If a chunk does not have the schema yet, it is converted.

A task returns an InputError as a value. If it raised it, Spark would retry the task and log a Java
stack trace.
"""

from __future__ import annotations

import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import pandas as pd

from learn.errors import DataError, InputError
from orca.common import OrcaContext
from orca.data import storage
from orca.data._shards.shard_rdd import ShardRDD
from orca.data._storage.task_access import TaskAccess
from orca.data.pandas._files import DataFile
from orca.data.pandas._request import ChunkLimit, Format, ReadRequest
from orca.data.pandas._schema import ChunkStats, Schema
from orca.data.shard import SparkXShards

if TYPE_CHECKING:
    from pyspark import RDD

_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 4 << 20, 32 << 20
_PANDAS_BACKEND_CHUNK_BYTES = 256 << 20  # That backend leaves a smaller file whole.


def read(request: ReadRequest, dtypes: dict[Any, Any] | None = None) -> SparkXShards:
    """Returns cached shards. `dtypes` is for the second read that a mixed column needs."""
    parse = partial(_parse_file, request.format, dtypes or {})
    with ExitStack() as on_exit:
        chunks = ShardRDD(map_files(request.files, parse))
        on_exit.callback(chunks.cache().uncache)
        stats = collect_by_partition(chunks.rdd, ChunkStats.of)
        first_frames = (file_stats[0].empty for file_stats in stats)
        request.format.check_files(dict(zip(request.files, first_frames, strict=True)))
        schema = Schema.of(request, [chunk for file_stats in stats for chunk in file_stats])
        if schema.dtypes_to_reread and dtypes is None:
            chunks.uncache()
            return read(request, schema.dtypes_to_reread)

        frames = _arrange(chunks.rdd, stats)
        if schema.needs_conversion:
            frames = frames.map(partial(_call_or_error, schema.convert))
        if frames is chunks.rdd:
            on_exit.pop_all()
            return SparkXShards(chunks, transient=True)
        return _compute(frames)


def map_files(
    files: list[DataFile], read_file: Callable[[DataFile, ChunkLimit], Iterator[Any]]
) -> RDD:
    """Returns an RDD with a partition for each file, which holds what `read_file` yields."""
    sc = OrcaContext.get_spark_context()
    size: float = _PANDAS_BACKEND_CHUNK_BYTES
    if OrcaContext.pandas_read_backend == "spark":
        bytes_per_core = sum(file.size for file in files) / sc.defaultParallelism
        size = min(max(bytes_per_core, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES)
    limit = ChunkLimit(size, OrcaContext._shard_size)
    access = TaskAccess(file.location for file in files)

    def read_or_error(file: DataFile) -> Iterator[Any]:
        try:
            with access.activate(file.location):
                _check_executor_sees(file)
                yield from read_file(file, limit)
        except InputError as error:
            yield error
        except OSError as error:
            yield DataError(
                f"An executor cannot read {file}: {error}. Check that the executors can reach it "
                "and have permission to read it."
            )

    return sc.parallelize(files, len(files)).flatMap(read_or_error)


def collect_by_partition(rdd: RDD, summarize: Callable[[Any], Any]) -> list[list[Any]]:
    """Collects a summary of each element, and raises the first error that a task returned."""
    partitions = rdd.map(partial(_call_or_error, summarize)).glom().collect()
    for result in (result for partition in partitions for result in partition):
        if isinstance(result, InputError):
            raise result
    return partitions


def one_per_partition(rdd: RDD, counts: list[int]) -> RDD:
    """Gives each element a partition, in order. `counts` has each old partition's size."""
    starts = list(accumulate(counts, initial=0))
    numbered = rdd.mapPartitionsWithIndex(lambda index, items: enumerate(items, starts[index]))
    return numbered.partitionBy(sum(counts), int).values()


def _parse_file(
    file_format: Format, dtypes: dict[Any, Any], file: DataFile, limit: ChunkLimit
) -> Iterator[pd.DataFrame]:
    for frame in file_format.read(file, limit, dtypes):
        for name, value in file.folder_columns.items():
            if name not in frame:
                frame[name] = value
        yield frame


def _arrange(chunks: RDD, stats: list[list[ChunkStats]]) -> RDD:
    """Drops the chunks that have no rows, and gives each of the others its own partition."""
    counts = [sum(chunk.num_rows > 0 for chunk in file_stats) for file_stats in stats]
    if not any(counts):
        return chunks.context.parallelize([stats[0][0].empty], 1)  # It keeps the columns.
    if not all(counts):
        chunks = chunks.filter(lambda chunk: len(chunk) > 0)
    return one_per_partition(chunks, counts) if max(counts) > 1 else chunks


def _compute(frames: RDD) -> SparkXShards:
    shards = SparkXShards(frames, transient=True).cache()
    try:
        collect_by_partition(frames, len)
    except BaseException:
        shards.uncache()
        raise
    return shards


def _check_executor_sees(file: DataFile) -> None:
    if file.location.is_local and getattr(storage.entry(file.location), "size", None) != file.size:
        raise DataError(
            f"The executor on {socket.gethostname()} does not see {file} as the driver does. On a "
            "cluster, put the file on HDFS, on S3 or in a folder that every machine mounts. If it "
            "is being written, wait for that to end."
        )


def _call_or_error(function: Callable[[Any], Any], item: Any) -> Any:
    try:
        return item if isinstance(item, InputError) else function(item)
    except InputError as error:
        return error

"""Runs a read in Spark.

1. One task for each file, or for each split of a large one, parses it into chunks. Spark caches
   them, and the driver receives each chunk's column statistics.
2. The driver settles one schema for all the chunks.
3. If a task has made several chunks, a shuffle gives each its own partition.
4. If a chunk does not have the schema yet, it is converted.

A task returns an InputError as a value. If it raised it, Spark would retry the task and log a Java
stack trace.
"""

from __future__ import annotations

import math
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any

import pandas as pd

from learn.errors import DataError, InputError
from orca.common import OrcaContext
from orca.data import storage
from orca.data._shards.shard_rdd import ShardRDD
from orca.data._shards.task_errors import reraise_task_errors
from orca.data._storage.task_access import TaskAccess
from orca.data.pandas._files import DataFile
from orca.data.pandas._request import ChunkLimit, Format, ReadRequest
from orca.data.pandas._schema import ChunkStats, Schema
from orca.data.shard import SparkXShards
from ray_context.spark import probe

if TYPE_CHECKING:
    from pyspark import RDD

_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 4 << 20, 32 << 20
_PANDAS_BACKEND_CHUNK_BYTES = 256 << 20  # That backend leaves a smaller file whole.


def read(request: ReadRequest, dtypes: dict[Any, Any] | None = None) -> SparkXShards:
    """Returns cached shards. `dtypes` is for the second read that a mixed column needs."""
    with ExitStack() as on_exit:
        files, chunks, stats = _parse_files(request, dtypes or {})
        on_exit.callback(chunks.uncache)
        first_frames = (file_stats[0].empty for file_stats in stats)
        request.format.check_files(dict(zip(files, first_frames, strict=True)))
        schema = Schema.of(request, list(chain.from_iterable(stats)))
        if schema.dtypes_to_reread and dtypes is None:
            chunks.uncache()
            return read(request, schema.dtypes_to_reread)

        frames = _arrange(chunks.rdd, stats)
        if schema.needs_conversion:
            frames = frames.map(partial(_call_or_error, schema.convert))
        if frames is chunks.rdd:
            on_exit.pop_all()
            return SparkXShards(chunks, transient=True)
        return SparkXShards(cache_and_summarize(frames, len)[0], transient=True)


def chunk_limit(files: list[DataFile]) -> ChunkLimit:
    size: float = _PANDAS_BACKEND_CHUNK_BYTES
    if OrcaContext.pandas_read_backend == "spark":
        cores = OrcaContext.get_spark_context().defaultParallelism
        bytes_per_core = math.ceil(sum(file.size for file in files) / cores)
        size = min(max(bytes_per_core, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES)
    return ChunkLimit(size, OrcaContext._shard_size)


def map_files(files: list[DataFile], read_file: Callable[[DataFile], Iterator[Any]]) -> RDD:
    """Returns an RDD with a partition for each file, which holds what `read_file` yields."""
    access = TaskAccess(file.location for file in files)

    def read_or_error(file: DataFile) -> Iterator[Any]:
        try:
            with access.activate(file.location):
                _check_executor_sees(file)
                yield from read_file(file)
        except InputError as error:
            yield error
        except OSError as error:
            yield DataError(
                f"An executor cannot read {file}: {error}. Check that the executors can reach it "
                "and have permission to read it."
            )

    return OrcaContext.get_spark_context().parallelize(files, len(files)).flatMap(read_or_error)


def cache_and_summarize(
    rdd: RDD, summarize: Callable[[Any], Any]
) -> tuple[ShardRDD, list[list[Any]]]:
    """Computes and caches an RDD, and returns it with the summaries of each partition's elements.

    It raises the first error that a task returned. The summaries travel in an accumulator, because
    `collect` would need a second Python task for each partition, which unpickles all of its data.
    """
    from pyspark.accumulators import AddingAccumulatorParam

    accumulator: Any = rdd.context.accumulator([], AddingAccumulatorParam([]))  # type: ignore[type-var]

    def report(index: int, items: Iterable[Any]) -> Iterator[Any]:
        summaries = []
        for item in items:
            summaries.append(_call_or_error(summarize, item))
            yield item
        accumulator.add([(index, summaries)])
        probe.clear_zip_importers()

    with ExitStack() as on_error:
        cached = ShardRDD(rdd.mapPartitionsWithIndex(report)).cache()
        on_error.callback(cached.uncache)
        with reraise_task_errors():
            cached.rdd._jrdd.count()  # PySpark's own `count` would send the data to Python again.
        by_index = dict(accumulator.value)  # A task that ran twice has reported twice.
        accumulator.value = []  # PySpark never frees an accumulator.
        partitions = [by_index[index] for index in range(rdd.getNumPartitions())]
        for summary in chain.from_iterable(partitions):
            if isinstance(summary, InputError):
                raise summary
        on_error.pop_all()
    return cached, partitions


def one_per_partition(rdd: RDD, counts: list[int]) -> RDD:
    """Gives each element a partition, in order. `counts` has each old partition's size."""
    starts = list(accumulate(counts, initial=0))
    numbered = rdd.mapPartitionsWithIndex(lambda index, items: enumerate(items, starts[index]))
    return numbered.partitionBy(sum(counts), int).values()


def _parse_files(
    request: ReadRequest, dtypes: dict[Any, Any]
) -> tuple[list[DataFile], ShardRDD, list[list[ChunkStats]]]:
    """Returns what each task has read, the cached chunks, and the statistics of each task's chunks.

    Files are split at line ends, on the guess that each is also the end of a row. A split that
    ends within a row has an unclosed quote, so if no split has an error, the guess was right.
    Otherwise the files are read whole, which also gives an error its true line number.
    """
    limit = chunk_limit(request.files)
    parse = partial(_parse_file, request.format, dtypes, limit)
    if limit.rows is None:
        with suppress(InputError, OSError):
            splits = [s for file in request.files for s in request.format.split(file, limit.size)]
            if len(splits) > len(request.files):
                return splits, *cache_and_summarize(map_files(splits, parse), ChunkStats.of)
    return request.files, *cache_and_summarize(map_files(request.files, parse), ChunkStats.of)


def _parse_file(
    file_format: Format, dtypes: dict[Any, Any], limit: ChunkLimit, file: DataFile
) -> Iterator[pd.DataFrame]:
    if file.byte_range:
        limit = ChunkLimit(math.inf, None)  # A split already has the size of a chunk.
    for frame in file_format.read(file, limit, dtypes):
        if file.byte_range and file.byte_range.start == len(frame) == 0:
            raise DataError(f"The rows of {file} begin after its first split.")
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

"""Streams a classic DataFrame to the BlockOwners, and merges small partitions on the way.

Each Python task costs Spark about 50 ms however few its rows, so small partitions share a task
through `coalesce`. That groups partitions by where they are stored, and not by their order. So each
row carries the number of its partition, from which the driver restores the order.
"""

from __future__ import annotations

import json
import re
import struct
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
import ray
from pyspark.sql import DataFrame

from orca.data._blocks import packing, stream, transfer
from orca.data._blocks.blocks import BLOCK_BYTES
from orca.data._blocks.owner import TASK_TIMEOUT_SECONDS, StoredPartition
from orca.data._blocks.owner_pool import Node, OwnerPool
from ray_context.spark import executors, session
from ray_context.spark.jvm import Py4JError

if TYPE_CHECKING:
    from pyspark import SparkContext

# Merging leaves at least this many tasks for each core, and one for this much of Spark's input.
_TASKS_PER_CORE = 4
_INPUT_BYTES_PER_TASK = 4 << 20
_UNKNOWN_BYTES = 1 << 50  # Spark's estimate is above this where it has none.
# How much one call to a BlockOwner puts back in order.
_BYTES_PER_CALL = 2 * BLOCK_BYTES
_PYTHON_NODE = re.compile("Python|Pandas|Arrow")

# The number of a partition, and how many consecutive rows of a stream come from it.
Run = tuple[int, int]


class _Slice(NamedTuple):
    """Describes consecutive rows of one block, which all come from one partition."""

    partition: int
    block: Any  # an ObjectRef
    start: int
    rows: int
    nbytes: int


def store(
    df: DataFrame, names: list[str], pool: OwnerPool, nodes: list[Node]
) -> transfer.Partitions:
    """Evaluates the DataFrame once, and stores its columns under these names, in row order."""
    packed, unpack = packing.pack_all(df)
    numbered = packed.selectExpr("*", f"spark_partition_id() AS partition_{uuid.uuid4().hex}")
    sc = df.sparkSession.sparkContext
    tasks = transfer.run_spark_job(sc, lambda: count_tasks(numbered))
    runs: list[list[Run]] = []

    def run_job(sender: stream.Sender) -> list[Any]:
        # Adding a column makes Spark copy every other, which takes seconds for a very wide table.
        source = packed if tasks is None else numbered.coalesce(tasks)
        task = _make_task(sender, unpack, is_numbered=tasks is not None)
        rows = source.mapInArrow(task, "answer string").collect()
        answers = [json.loads(row.answer) for row in rows]
        runs.extend(answer["runs"] for answer in answers)
        return [answer["stream"] for answer in answers]

    streams = transfer.store_through_sockets(sc, run_job, names, pool, nodes)
    return streams if tasks is None else _in_row_order(streams, runs, names, pool, nodes)


def _make_task(
    sender: stream.Sender, unpack: packing.Unpack, *, is_numbered: bool
) -> Callable[[stream.Batches], stream.Batches]:
    """Returns the function for `mapInArrow`, which sends the rows and yields an answer as JSON.

    With `is_numbered`, the last column holds the rows' partitions. That column is not sent, and the
    answer has its runs. Like `sender`, the function is pickled by value, and must refer to nothing
    else in this module.
    """

    def run_task(batches: stream.Batches) -> Iterator[pa.RecordBatch]:
        runs: list[Run] = []

        def rows_to_send(batch: pa.RecordBatch) -> pa.RecordBatch:
            arrays = batch.columns
            if is_numbered:
                counts = arrays.pop().value_counts()  # in the order of their first rows
                runs.extend(zip(*(member.to_pylist() for member in counts.flatten()), strict=True))
            columns = unpack(arrays)
            return pa.RecordBatch.from_arrays(columns, list(map(str, range(len(columns)))))

        if answer := sender(map(rows_to_send, filter(len, batches))):
            text = json.dumps({"stream": answer, "runs": runs}).encode()
            # pa.array would import pandas, which takes longer than sending a small partition.
            offsets, content = pa.py_buffer(struct.pack("2i", 0, len(text))), pa.py_buffer(text)
            column = pa.StringArray.from_buffers(1, offsets, content)
            yield pa.RecordBatch.from_arrays([column], ["answer"])

    return run_task


# Choosing the number of tasks


def count_tasks(df: DataFrame) -> int | None:
    """Returns into how many tasks to merge the partitions, or None to leave them as they are.

    It reads only Spark's plan, because `df.rdd.getNumPartitions()` would run the plan's shuffles.
    """
    with suppress(Py4JError):  # A vendor's Spark may have other classes, or forbid these calls.
        query = df._jdf.queryExecution()
        partitions = _count_mergeable_partitions(query.executedPlan())
        if partitions and (cores := _count_cores(df.sparkSession.sparkContext)):
            leaves = _as_list(query.optimizedPlan().collectLeaves())
            sizes = (int(str(leaf.stats().sizeInBytes())) for leaf in leaves)
            input_bytes = sum(size for size in sizes if size < _UNKNOWN_BYTES)
            tasks = max(_TASKS_PER_CORE * cores, input_bytes // _INPUT_BYTES_PER_TASK)
            return tasks if tasks < partitions else None
    return None


def _count_mergeable_partitions(plan: Any) -> int:
    """Returns how many partitions the plan's last stage may have, or 0 if they must stay apart.

    They must if the stage runs Python code, which may be slow, need a barrier, or use the number of
    its task. Files are not counted, since Spark already packs small ones into one partition.
    """
    count, pending = 0, [plan]
    while pending:
        node = pending.pop()
        kind = node.getClass().getSimpleName()
        if _PYTHON_NODE.search(kind):
            return 0
        if kind == "AdaptiveSparkPlanExec":
            pending.append(node.initialPlan())
        elif kind in ("ShuffleExchangeExec", "RangeExec"):
            count += node.outputPartitioning().numPartitions()
        elif kind == "RDDScanExec":
            if "PythonRDD" in node.rdd().toDebugString():
                return 0
            count += node.rdd().getNumPartitions()
        elif kind == "InMemoryTableScanExec":
            cache = node.relation().cacheBuilder()
            if cache.isCachedColumnBuffersLoaded():
                count += cache.cachedColumnBuffers().getNumPartitions()
            else:
                pending.append(cache.cachedPlan())
        elif kind != "BroadcastExchangeExec":
            pending += _as_list(node.children())
    return count


def _count_cores(sc: SparkContext) -> int | None:
    """Returns how many cores Spark has or may be given, or None if there is no known limit."""
    if session.is_local(sc):
        return session.local_cores(sc)
    conf, live = dict(sc.getConf().getAll()), executors.list_live(sc)
    allowed = executors.max_count(conf)
    if not live or (allowed is None and executors.is_dynamic(conf)):
        return None
    return max(len(live), allowed or 0) * max(executor.cores for executor in live)


def _as_list(scala_sequence: Any) -> list[Any]:
    return [scala_sequence.apply(index) for index in range(scala_sequence.size())]


# Restoring the order


def _in_row_order(
    streams: transfer.Partitions,
    runs: Sequence[Sequence[Run]],
    names: list[str],
    pool: OwnerPool,
    nodes: list[Node],
) -> transfer.Partitions:
    """Sorts the streams. If their partitions interleave, it copies the rows into new blocks."""
    order = sorted(range(len(streams)), key=lambda index: runs[index][0])
    numbers = [partition for index in order for partition, _ in runs[index]]
    if numbers == sorted(numbers):
        return [streams[index] for index in order]
    slices = (part for index in order for part in _slices(streams[index][1], runs[index], names))
    pending = deque(sorted(slices, key=lambda part: part.partition))
    streams.clear()  # Ray can now free each old block as soon as it has been copied.
    return transfer.store_in_turn(names, _join_slices, _take_groups(pending), pool, nodes)


def _slices(stored: StoredPartition, runs: Sequence[Run], names: list[str]) -> Iterator[_Slice]:
    """Cuts a stream wherever a run or a block ends."""
    blocks = zip(stored.refs, stored.block_rows, strict=True)
    block, start, end, row_bytes = None, 0, 0, stored.stats.row_bytes(names)
    for partition, remaining in runs:
        while remaining:
            if start == end:
                start, (block, end) = 0, next(blocks)
            rows = min(remaining, end - start)
            yield _Slice(partition, block, start, rows, rows * row_bytes)
            start, remaining = start + rows, remaining - rows


def _take_groups(slices: deque[_Slice]) -> Iterator[list[_Slice]]:
    while slices:
        group, nbytes = [], 0
        while slices and nbytes < _BYTES_PER_CALL:
            group.append(slices.popleft())
            nbytes += group[-1].nbytes
        yield group


def _join_slices(slices: list[_Slice]) -> pa.Table:
    refs = list({part.block for part in slices})
    blocks = dict(zip(refs, ray.get(refs, timeout=TASK_TIMEOUT_SECONDS), strict=True))
    tables = [blocks[part.block].slice(part.start, part.rows) for part in slices]
    return pa.concat_tables(tables).combine_chunks()

"""The actor that puts Spark's rows into Ray's object store.

An object dies with the process that put it. Spark's Python workers come and go, so this one does
the putting, and lives as long as the context. There is one on each node that takes rows.
"""

from __future__ import annotations

import pickle
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray

from learn.data.table_stats import TableStats
from orca.data._blocks import limits
from orca.data._blocks.blocks import BLOCK_BYTES, split_into_blocks
from orca.data._blocks.stream import Batches, Endpoint, Receiver
from ray_context import object_store
from ray_context.errors import NodeLostError

_FETCH_SECONDS = 600.0
# Blocks in the making at once. Executors without a node of their own may send hundreds of streams.
_GATHERING = threading.Semaphore(16)


class Part(NamedTuple):
    """One partition, stored. It has no schema if it has no rows."""

    schema: pa.Schema | None
    blocks: list[tuple[Any, int]]  # a reference and a number of rows
    # Packed, since a survey takes a kilobyte a column, and there is one for each partition.
    packed_survey: bytes

    @property
    def survey(self) -> TableStats:
        return pickle.loads(zlib.decompress(self.packed_survey))


class BlockOwner:
    """Holds no reference once it has handed it over, so the blocks go when their handle does."""

    def __init__(self) -> None:
        self._receivers: dict[str, Receiver[Part]] = {}
        self._stored = 0
        self._schema: pa.Schema | None = None

    def ping(self) -> bool:
        return True

    def rows_stored(self) -> int:
        """Since it started, retried partitions too."""
        return self._stored

    def listen(self, conversion: str, names: Sequence[str], host: str) -> Endpoint:
        receiver = Receiver(host, partial(self._store, names, counter=count(1)))
        self._receivers[conversion] = receiver
        return receiver.endpoint

    def finish(self, conversion: str, receipts: Sequence[str]) -> list[Part]:
        return self._receivers.pop(conversion).close(receipts)

    def abort(self, conversion: str) -> Exception | None:
        """Drops what has arrived. Gives the reason if the failure was on this side."""
        receiver = self._receivers.pop(conversion, None)
        if receiver is None:
            return None
        receiver.close()
        return receiver.failure

    def cut(self, block: pa.Table, names: list[str], rows: np.ndarray) -> pa.Table:
        """For a worker on another node."""
        return block.select(names).take(rows)

    def adopt(self, names: Sequence[str], to_table: Callable[[Any], pa.Table], block: Any) -> Part:
        """Stores a block that is in the object store in another form."""
        return self._store(names, to_table(block).to_batches())

    def fetch(self, names: Sequence[str], executor: str, *partition: Any) -> Part:
        """Stores a partition that a raydp executor has cached as Arrow.

        raydp's own task for this retries for ever, and takes a new process for each partition.
        """
        # Ray allows calls to Java actors only with this set, and has no public way to set it.
        ray._private.worker.global_worker.set_load_code_from_local(True)
        try:
            holder = ray.get_actor(executor)
        except ValueError:
            raise NodeLostError(f"{executor} was lost while Spark's rows were converted.") from None
        fetched: Any = holder.getRDDPartition.remote(*partition)
        return self._store(names, pa.ipc.open_stream(ray.get(fetched, timeout=_FETCH_SECONDS)))

    def _store(
        self, names: Sequence[str], batches: Batches, counter: Iterator[int] | None = None
    ) -> Part:
        """`counter` numbers the blocks of the whole conversion."""
        schema, gathered, counter = None, gather(batches), counter or count(1)
        blocks: list[tuple[Any, int]] = []
        whole = TableStats()
        while True:
            with _GATHERING:
                stored = [
                    _put(names, each)
                    for table in islice(gathered, 1)
                    for each in split_into_blocks(table)
                ]
            if not stored:
                return Part(schema, blocks, zlib.compress(pickle.dumps(whole), 1))
            schema = self._shared(stored[0][0])
            blocks += [(ref, survey.rows) for _, ref, survey in stored]
            whole = sum((survey for *_, survey in stored), whole)
            rows = sum(survey.rows for *_, survey in stored)
            self._stored += rows
            limits.check_blocks(max(next(counter) for _ in stored))

    def _shared(self, schema: pa.Schema) -> pa.Schema:
        """One object for all the parts of a conversion, so that it is held and sent once."""
        last = self._schema
        self._schema = schema = last if last and last.equals(schema, True) else schema
        return schema


def _put(names: Sequence[str], table: pa.Table) -> tuple[pa.Schema, Any, TableStats]:
    table = pa.Table.from_arrays(list(map(_with_offsets, table.columns)), names=list(names))
    return table.schema, object_store.put(table), TableStats.of(table)


def _with_offsets(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Copies a column that Ray could not serialize as it is.

    Where all the arrays or maps of a batch are empty or null, Spark sends an empty buffer for the
    offsets of their elements. Ray expects it to hold one 0, which Arrow's copy does.
    """
    buffers = (buffer for chunk in column.chunks for buffer in chunk.buffers())
    has_empty_buffer = any(buffer is not None and not buffer.size for buffer in buffers)
    return pa.concat_arrays(column.chunks) if has_empty_buffer else column


def gather(batches: Batches) -> Iterator[pa.Table]:
    """Joins batches into tables that fit a block, unless one batch alone does not."""
    pending: list[pa.RecordBatch] = []
    size = 0

    def taken() -> pa.Table:
        """So that nothing here holds the table while its stream waits for its next turn."""
        table = pa.Table.from_batches(pending)
        pending.clear()
        return table

    for batch in filter(len, batches):
        if pending and size + batch.nbytes > BLOCK_BYTES:
            yield taken()
            size = 0
        pending.append(batch)
        size += batch.nbytes
    if pending:
        yield taken()

"""Moves the rows of a Spark Connect DataFrame into the object store.

Spark's tasks may be unable to reach Ray, so the rows either stream through this process, or go
through Parquet files in the context's `staging_dir`.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame

from orca.data._blocks import packing, staging, stream, transfer
from orca.data._blocks.blocks import BLOCK_BYTES
from orca.data._blocks.owner_pool import Node, OwnerPool, prefer_compute_nodes
from ray_context.errors import ResourceError
from ray_context.spark import connect_calls

# The nodes take turns to receive this much, so that the rows are spread over all of them.
_BYTES_PER_TURN = 8 * BLOCK_BYTES


def store(
    df: DataFrame, names: list[str], staging_dir: str | None, pool: OwnerPool, nodes: list[Node]
) -> transfer.Partitions:
    """Evaluates the DataFrame once, and stores its columns under these names, in row order."""
    with _recording_progress(df.sparkSession, pool):
        if staging_dir is not None:
            schema = connect_calls.run(df.sparkSession, partial(_streamed_schema, df, names))
            return staging.store_through_parquet(df, schema, staging_dir, pool, nodes)

        def send_rows(endpoints: Sequence[stream.Endpoint]) -> list[tuple[int, str]]:
            return connect_calls.run(df.sparkSession, partial(_forward, df, endpoints))

        addresses = {node: node.ip for node in prefer_compute_nodes(nodes)}
        return transfer.receive_streams(send_rows, addresses, names, pool)


def _forward(df: DataFrame, endpoints: Sequence[stream.Endpoint]) -> list[tuple[int, str]]:
    """Sends each batch on as it arrives. Returns the receiver and the receipt of each stream."""
    sent_bytes = 0

    def turn_of(batch: pa.RecordBatch) -> int:
        nonlocal sent_bytes
        sent_bytes += batch.nbytes
        return sent_bytes // _BYTES_PER_TURN

    streams: list[tuple[int, str]] = []
    names, (packed, unpack) = df.columns, packing.pack_all(df)
    with closing(_arrow_tables(packed)) as tables:
        batches = (
            pa.record_batch(unpack(batch.columns), names)
            for table in tables
            for batch in filter(len, table.to_batches())
        )
        for _, batches_of_turn in groupby(batches, turn_of):
            receiver = len(streams) % len(endpoints)
            answer = stream.make_sender([endpoints[receiver]], [None])(batches_of_turn)
            assert answer is not None  # No turn is empty.
            streams.append((receiver, answer[1]))
    return streams


def _streamed_schema(df: DataFrame, names: list[str]) -> pa.Schema:
    """Returns the types that a stream would have, including the time zone, without any rows."""
    [empty] = _arrow_tables(df.sparkSession.createDataFrame([], df.schema))
    return pa.schema(zip(names, empty.schema.types, strict=True))


def _arrow_tables(df: Any) -> Generator[pa.Table, None, None]:
    """Yields the DataFrame's rows in order, with one table for each batch that the server sends.

    This uses the client's private iterator, as `toLocalIterator` does. Of the public methods,
    `toArrow` keeps all the rows, and `toLocalIterator` makes a Python object of every value.
    """
    client, plan = df.sparkSession.client, df._plan
    items = client.to_table_as_iterator(plan.to_proto(client), plan.observations)
    try:
        with closing(items):
            yield from (item for item in items if isinstance(item, pa.Table))  # not the schema
    except Exception as error:
        if "spark.driver.maxResultSize" not in str(error):
            raise
        raise ResourceError(
            "The rows are larger than the Spark Connect server's spark.driver.maxResultSize, which "
            "limits what it sends to a client. Pass init_orca_context a staging_dir= that both "
            "Spark and Ray can reach, or raise that setting on the server."
        ) from error


@contextmanager
def _recording_progress(session: Any, pool: OwnerPool) -> Iterator[None]:
    """Keeps the server's latest count of tasks in the pool, where the progress bar reads it."""

    def record(stages: Any, **_: Any) -> None:
        done = sum(stage.num_completed_tasks for stage in stages or ())
        pool.connect_tasks = done, sum(stage.num_tasks for stage in stages or ())

    session.registerProgressHandler(record)
    try:
        yield
    finally:
        session.removeProgressHandler(record)
        pool.connect_tasks = 0, 0

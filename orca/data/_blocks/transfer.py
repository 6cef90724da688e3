"""Turns rows that are spread over the cluster into Blocks. The driver keeps none of them."""

from __future__ import annotations

import uuid
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa
import ray
from pyspark import InheritableThread
from ray.exceptions import RayError, RayTaskError

from learn.data.table_stats import TableStats
from learn.errors import InputError
from orca.data._blocks import limits, schemas, stream
from orca.data._blocks.blocks import OWNER_TIMEOUT_SECONDS, Blocks
from orca.data._blocks.owner import TASK_TIMEOUT_SECONDS, StoredPartition
from orca.data._blocks.owner_pool import (
    BlockLocations,
    Node,
    OwnerPool,
    live_nodes,
    prefer_compute_nodes,
)
from ray_context import background, object_store
from ray_context.context import RayContext
from ray_context.errors import ContextError, NodeLostError, ResourceError
from ray_context.spark import probe, session
from ray_context.spark.jvm import Py4JError

if TYPE_CHECKING:
    from pyspark import SparkContext

_LOOPBACK = "127.0.0.1"
_CALLS_IN_FLIGHT_PER_NODE = 4
_T = TypeVar("_T")

# The stored partitions in row order, each with the node that holds it.
Partitions = list[tuple[Node, StoredPartition]]
# Hands all the rows to the BlockOwners on some of the given nodes.
StoreRows = Callable[[OwnerPool, list[Node]], Partitions]


def to_blocks(store_rows: StoreRows, empty_schema: pa.Schema, context: RayContext) -> Blocks:
    """Calls `store_rows`, and combines the partitions that it stores into one Blocks.

    `empty_schema` is used only if there are no rows. Otherwise the rows' own schema is preferred,
    because it has the time zone of Spark's session.
    """
    pool = OwnerPool.of(context)
    pool.drop_dead_owners()
    nodes = live_nodes()
    try:
        partitions = store_rows(pool, nodes)
        partition_schemas = [partition.schema for _, partition in partitions if partition.schema]
        schema = schemas.unify(partition_schemas or [empty_schema])
        partitions = _cast_partitions(pool, partitions, schema)
    except RayError as error:
        raise _explain_failure(error) from error
    refs = tuple(ref for _, partition in partitions for ref in partition.refs)
    limits.check_blocks(len(refs))
    owners = [(node.id, pool.owner_on(node)) for node, part in partitions for _ in part.refs]
    return Blocks(
        schema=schema,
        refs=refs,
        block_rows=tuple(rows for _, partition in partitions for rows in partition.block_rows),
        stats=sum((partition.stats for _, partition in partitions), TableStats()),
        connection=context.cluster.connection,
        owners=tuple(dict(owners).values()),
        remote_blocks=BlockLocations(refs, owners) if len(nodes) > 1 else None,
    )


def store_through_sockets(
    sc: SparkContext,
    run_job: Callable[[stream.Sender], list[Any]],
    names: list[str],
    pool: OwnerPool,
    nodes: list[Node],
) -> Partitions:
    """Has Spark's tasks stream their rows to the BlockOwners.

    `run_job` runs a Spark job that applies the sender to every partition. It returns what the
    sender returns, in row order: the index of the receiver and the receipt for each stream.
    """
    if session.is_local(sc):
        nodes = [node for node in nodes if node.id == ray.get_runtime_context().get_node_id()]
    addresses = {node: _address_for_executors(sc, node) for node in prefer_compute_nodes(nodes)}

    def send_rows(endpoints: Sequence[stream.Endpoint]) -> list[Any]:
        sender = stream.make_sender(endpoints, [node.executor for node in addresses])
        job = partial(session.retry_after_dead_workers, sc, partial(run_job, sender))
        return run_spark_job(sc, job)

    return receive_streams(send_rows, addresses, names, pool)


def receive_streams(
    send_rows: Callable[[Sequence[stream.Endpoint]], list[Any]],
    addresses: dict[Node, str],
    names: list[str],
    pool: OwnerPool,
) -> Partitions:
    """Has each node's BlockOwner listen at its address, and store what `send_rows` sends there.

    `send_rows` returns the index of the endpoint and the receipt for each stream, in row order.
    """
    conversion_id, nodes = uuid.uuid4().hex, list(addresses)
    owners = [pool.owner_on(node) for node in nodes]
    try:
        calls = [
            owner.listen.remote(conversion_id, names, address)
            for owner, address in zip(owners, addresses.values(), strict=True)
        ]
        streams = send_rows(_get(calls))
        calls = [
            owner.finish.remote(
                conversion_id, [receipt for receiver, receipt in streams if receiver == index]
            )
            for index, owner in enumerate(owners)
        ]
        by_receiver = [iter(partitions) for partitions in _get(calls)]
        return [(nodes[receiver], next(by_receiver[receiver])) for receiver, _ in streams]
    except BaseException as error:
        calls = [owner.abort.remote(conversion_id) for owner in owners]
        # If an owner could not store the rows, the sender has seen only a broken connection.
        if isinstance(error, Exception) and (failures := list(filter(None, _get(calls)))):
            raise _explain_failure(failures[0]) from error
        raise


def store_in_turn(
    names: list[str],
    read: Callable[[Any], pa.Table | stream.Batches],
    values: Iterable[Any],
    pool: OwnerPool,
    nodes: list[Node],
) -> Partitions:
    """Has the nodes take turns to store `read(value)`, with a few calls in flight at a time."""
    nodes = prefer_compute_nodes(nodes)
    partitions: Partitions = []
    in_flight: deque[tuple[Node, Any]] = deque()

    def wait_for_oldest() -> None:
        node, call = in_flight.popleft()
        partitions.append((node, ray.get(call, timeout=TASK_TIMEOUT_SECONDS)))

    for index, value in enumerate(values):
        node = nodes[index % len(nodes)]
        in_flight.append((node, pool.owner_on(node).store_object.remote(names, read, value)))
        if len(in_flight) > _CALLS_IN_FLIGHT_PER_NODE * len(nodes):
            wait_for_oldest()
    while in_flight:
        wait_for_oldest()
    return partitions


def run_spark_job(sc: SparkContext, job: Callable[[], _T]) -> _T:
    """Runs a Spark job on another thread, so that Ctrl-C cancels it and raises KeyboardInterrupt.

    On Ctrl-C pyspark cancels its jobs over the main thread's connection to the JVM. If that is
    waiting for the job, the call breaks the connection and raises a py4j error instead.
    """
    tag = f"orca-{uuid.uuid4().hex}"

    def tagged_job() -> _T:
        sc.addJobTag(tag)  # This applies only to the jobs of this thread.
        return job()

    try:
        return background.submit(tagged_job, thread_type=InheritableThread).result()
    except KeyboardInterrupt:
        # A notebook's kernel replaces pyspark's signal handler, which would cancel the job.
        with suppress(Py4JError):
            sc.cancelJobsWithTag(tag)
        raise


def _address_for_executors(sc: SparkContext, node: Node) -> str:
    """Returns the address on which the node's BlockOwner must listen to be reached by Spark."""
    if session.is_local(sc):
        return _LOOPBACK
    if node.ip == _LOOPBACK:  # Ray runs only on the driver's machine, and Spark on a cluster.
        return probe.address_toward(str(sc.getConf().get("spark.driver.host")))
    return node.ip


def _cast_partitions(pool: OwnerPool, partitions: Partitions, schema: pa.Schema) -> Partitions:
    """Gives all blocks one schema. One shard may hold integers where the next holds floats."""
    result, cast = [], partial(schemas.cast, schema)
    for node, partition in partitions:
        if partition.schema in (None, schema):
            result.append((node, partition))
            continue
        for ref in partition.refs:
            call = pool.owner_on(node).store_object.remote(schema.names, cast, ref)
            result.append((node, _get(call)))
    return result


def _explain_failure(error: Exception) -> RuntimeError:
    """Returns the error to raise for a failure in Ray or in a BlockOwner."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, ResourceError | NodeLostError | InputError):
        return cause
    if isinstance(cause, object_store.LOSS_ERRORS):
        return NodeLostError(
            "A node or an executor was lost while Spark's rows were converted. Run the call again, "
            "and look at the cluster's logs if it happens again."
        )
    return ContextError(
        f"The rows did not reach Ray's object store: {type(cause).__name__}: {cause}. Check "
        "that Ray's nodes are running, and run the call again."
    )


def _get(calls: Any) -> Any:
    return ray.get(calls, timeout=OWNER_TIMEOUT_SECONDS)

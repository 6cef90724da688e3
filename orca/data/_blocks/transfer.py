"""Makes Blocks of rows that lie in the cluster. None passes through the driver."""

from __future__ import annotations

import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
import ray
from pyspark import InheritableThread, SparkContext
from pyspark.sql import DataFrame
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from learn.data.table_stats import TableStats
from learn.errors import InputError
from orca.data._blocks import limits, schemas, stream
from orca.data._blocks.blocks import Blocks
from orca.data._blocks.locations import Home, OwnerDealer, live_homes
from orca.data._blocks.owner import BlockOwner, Part
from orca.data._blocks.spark_cache import CachedConversions
from orca.data._convert import spark_columns
from ray_context import object_store
from ray_context.context import RayContext
from ray_context.errors import ContextError, NodeLostError, ResourceError
from ray_context.runtime import spark_on_ray
from ray_context.spark import executors, probe, session

_ANSWER_SECONDS = 120.0
_GLANCE_SECONDS = 2.0
_FETCHES_AT_ONCE = 4
_LOOPBACK = "127.0.0.1"
# raydp hands over a partition as one object, which must fit its executor's heap and the store.
_RAYDP_PARTITION_BYTES = 128 << 20
_T = TypeVar("_T")

OwnerAt = Callable[[Home], Any]
Placed = list[tuple[Home, Part]]  # in row order
Route = Callable[[list[Home], OwnerAt], Placed]


def spark_to_blocks(df: DataFrame, columns: list[str], ctx: RayContext) -> Blocks:
    """These top-level columns of `df`, in its row order, from one evaluation of it."""
    check_session(df)
    schema = arrow_schema(df, columns)
    transfers = ctx.cluster.shared_resource(_transfers)
    transfers.forget_lost()

    def route(homes: list[Home], keeper_at: OwnerAt) -> Placed:
        selected = spark_columns.select_with_safe_names(df, columns)
        sc = df.sparkSession.sparkContext

        def send(sender: stream.Sender) -> list[Any]:
            return selected.mapInArrow(sender, stream.RECEIPT_SCHEMA).collect()

        with_raydp = spark_on_ray.can_convert(sc)
        parts = _through_raydp(selected, columns, homes, keeper_at) if with_raydp else None
        return through_sockets(sc, send, columns, homes, keeper_at) if parts is None else parts

    return transfers.cached.get(df, columns, partial(_convert, route, schema, ctx))


def to_blocks(route: Route, columns: list[str], ctx: RayContext) -> Blocks:
    """For rows whose types are not known until they have been read."""
    ctx.cluster.shared_resource(_transfers).forget_lost()
    return _convert(route, pa.schema((name, pa.null()) for name in columns), ctx)


def row_counter(ctx: RayContext) -> Callable[[], int]:
    """Gives a count that rises while rows are converted. Any thread may ask, and starts nothing."""
    return ctx.cluster.shared_resource(_transfers).rows_stored


def _convert(route: Route, schema: pa.Schema, ctx: RayContext) -> Blocks:
    homes, keeper_at = live_homes(), ctx.cluster.shared_resource(_transfers).keeper
    try:
        parts = route(homes, keeper_at)
        # The rows' own schema where there are any: it has the session's time zone.
        schema = schemas.common([part.schema for _, part in parts if part.schema] or [schema])
        parts = _cast(parts, schema, keeper_at)
    except RayError as error:
        raise _failure(error) from error
    blocks = [block for _, part in parts for block in part.blocks]
    limits.check_blocks(len(blocks))
    keepers = [(home.node, keeper_at(home)) for home, part in parts for _ in part.blocks]
    dealer = OwnerDealer([ref for ref, _ in blocks], keepers) if len(homes) > 1 else None
    survey = sum((part.survey for _, part in parts), TableStats())
    return Blocks(
        schema=schema,
        refs=tuple(ref for ref, _ in blocks),
        block_rows=tuple(rows for _, rows in blocks),
        stats=survey,
        connection=ctx.cluster.connection,
        owners=tuple(dict(keepers).values()),
        remote_blocks=dealer,
    )


def _cast(parts: Placed, schema: pa.Schema, keeper_at: OwnerAt) -> Placed:
    """One shard may hold integers where the next holds floats."""
    result, cast = [], partial(schemas.cast, schema)
    for home, part in parts:
        if part.schema in (None, schema):
            result.append((home, part))
            continue
        for ref, _ in part.blocks:
            result.append((home, _answer(keeper_at(home).adopt.remote(schema.names, cast, ref))))
    return result


def _failure(error: Exception) -> RuntimeError:
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, ResourceError | NodeLostError | InputError):
        return cause
    if isinstance(cause, object_store.LOSS_ERRORS):
        return NodeLostError("A node or an executor was lost while Spark's rows were converted.")
    return ContextError(
        f"The rows did not reach Ray's object store: {type(cause).__name__}: {cause}"
    )


def check_session(df: DataFrame) -> None:
    """Refuses a DataFrame whose session cannot hand out Arrow."""
    if type(df).__module__.startswith("pyspark.sql.connect"):
        raise ContextError(session.SPARK_CONNECT_ERROR)
    if not session.is_running(df.sparkSession):
        raise ContextError(
            "This DataFrame's Spark session has stopped. Make it again in the running session."
        )
    # Any call to a JVM that has died raises with the cause. Reading df.schema would hide that.
    _ = df.sparkSession.version


class _Transfers:
    """What conversions share during one run of Ray."""

    def __init__(self) -> None:
        self.cached = CachedConversions()
        self._keepers: dict[str, Any] = {}
        self._lock = threading.Lock()

    def keeper(self, home: Home) -> Any:
        with self._lock:
            if home.node not in self._keepers:
                there = NodeAffinitySchedulingStrategy(home.node, False)
                options = {"num_cpus": 0, "max_concurrency": 16, "scheduling_strategy": there}
                self._keepers[home.node] = ray.remote(BlockOwner).options(**options).remote()
            return self._keepers[home.node]

    def forget_lost(self) -> None:
        with self._lock:
            pings = {node: keeper.ping.remote() for node, keeper in self._keepers.items()}
            for node, ping in pings.items():
                try:
                    _answer(ping)
                except RayError:
                    del self._keepers[node]
                    self.cached.clear()  # the blocks died with it

    def rows_stored(self) -> int:
        asked = [keeper.rows_stored.remote() for keeper in list(self._keepers.values())]
        try:
            return sum(ray.get(asked, timeout=_GLANCE_SECONDS)) if asked else 0
        except RayError:
            return 0

    def close(self) -> None:
        self.cached.close()
        self._keepers = {}  # Ray ends each with its last handle, which Blocks hold


@contextmanager
def _transfers() -> Iterator[_Transfers]:
    transfers = _Transfers()
    try:
        yield transfers
    finally:
        transfers.close()


def through_sockets(
    sc: SparkContext,
    send: Callable[[stream.Sender], list[Any]],
    names: list[str],
    homes: list[Home],
    keeper_at: OwnerAt,
) -> Placed:
    """`send` runs the Spark job, and gives each stream's receiver and receipt, in order."""
    conversion = uuid.uuid4().hex
    if session.is_local(sc):
        homes = [home for home in homes if home.node == ray.get_runtime_context().get_node_id()]
    homes = [home for home in homes if home.has_cpus] or homes
    keepers = [keeper_at(home) for home in homes]
    try:
        listening = [
            keeper.listen.remote(conversion, names, _address_for_executors(sc, home))
            for keeper, home in zip(keepers, homes, strict=True)
        ]
        opened = _answer(listening)
        endpoints = [e._replace(executor=h.executor) for e, h in zip(opened, homes, strict=True)]
        job = partial(send, stream.sender(endpoints))
        sent = _interruptible(partial(session.retry_after_dead_workers, sc, job))
        finished = [
            keeper.finish.remote(
                conversion, [receipt for receiver, receipt in sent if receiver == number]
            )
            for number, keeper in enumerate(keepers)
        ]
        parts = [iter(own) for own in _answer(finished)]
        return [(homes[receiver], next(parts[receiver])) for receiver, _ in sent]
    except BaseException as error:
        aborted = [keeper.abort.remote(conversion) for keeper in keepers]
        for failure in filter(None, _answer(aborted)) if isinstance(error, Exception) else ():
            raise _failure(failure) from error
        raise


def _address_for_executors(sc: SparkContext, home: Home) -> str:
    if session.is_local(sc):
        return _LOOPBACK
    if home.ip == _LOOPBACK:  # a local Ray on the driver's machine, beside a Spark cluster
        return probe.address_toward(str(sc.getConf().get("spark.driver.host")))
    return home.ip


def _through_raydp(
    df: DataFrame, names: list[str], homes: list[Home], keeper_at: OwnerAt
) -> Placed | None:
    """raydp's conversion: its executors cache each partition as Arrow, and serve it to Ray.

    None if a partition is too large for that.

    Its Python wrapper is passed by, because that runs the plan's shuffles twice, and needs free
    CPUs to build a Ray Dataset that would be thrown away.
    """
    jvm = session.jvm()
    writer = jvm.org.apache.spark.sql.raydp.ObjectStoreWriter
    level = jvm.org.apache.spark.storage.StorageLevel.MEMORY_AND_DISK()
    cached = _interruptible(lambda: writer.prepareRecoverableRDD(df._jdf, level))
    rdd, schema, agent = cached.rddId(), cached.schemaJson(), cached.driverAgentUrl()
    hosts = {
        executor.id: executor.host for executor in executors.list_live(df.sparkSession.sparkContext)
    }
    try:
        if any(
            _cached_bytes(rdd, n) > _RAYDP_PARTITION_BYTES for n in range(len(cached.locations()))
        ):
            return None
        fetches: list[Any] = []
        chosen: list[Home] = []
        by_home = defaultdict[Home, list[Any]](list)
        for index, executor in enumerate(cached.locations()):
            near = [home for home in homes if home.ip == hosts.get(executor)] or homes
            near = [home for home in near if home.has_cpus] or near
            chosen.append(near[index % len(near)])
            earlier = by_home[chosen[-1]]
            if len(earlier) >= _FETCHES_AT_ONCE:
                ray.get(earlier[-_FETCHES_AT_ONCE])
            fetch, actor = keeper_at(chosen[-1]).fetch, f"raydp-executor-{executor}"
            fetches.append(fetch.remote(names, actor, rdd, index, schema, agent))
            earlier.append(fetches[-1])
        return list(zip(chosen, ray.get(fetches), strict=True))  # the keeper bounds each
    finally:
        writer.releaseRecoverableRDD(rdd)


def _cached_bytes(rdd: int, partition: int) -> int:
    core = session.jvm().org.apache.spark
    master = core.SparkEnv.get().blockManager().master()
    found = master.getLocationsAndStatus(core.storage.RDDBlockId(rdd, partition), "")
    return 0 if found.isEmpty() else max((s := found.get().status()).memSize(), s.diskSize())


def _interruptible(job: Callable[[], _T]) -> _T:
    """Runs a Spark job on another thread.

    On Ctrl-C pyspark cancels its jobs over the main thread's connection to the JVM. If that is
    waiting for the job, the call breaks the connection and raises a py4j error instead.
    """
    result: Future[_T] = Future()

    def run() -> None:
        try:
            result.set_result(job())
        except BaseException as error:
            result.set_exception(error)

    InheritableThread(run, daemon=True).start()
    return result.result()


def _answer(asked: Any) -> Any:
    return ray.get(asked, timeout=_ANSWER_SECONDS)


def arrow_schema(df: DataFrame, columns: list[str]) -> pa.Schema:
    kinds = spark_columns.arrow_types(spark_columns.fields(df, columns))
    return pa.schema(zip(columns, kinds, strict=True))

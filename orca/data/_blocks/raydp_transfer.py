"""Moves a DataFrame's rows into the object store when Spark runs on Ray, through raydp.

raydp's executors cache each partition as Arrow, and a BlockOwner then fetches it. raydp's Python
wrapper for this is not used, because it runs the plan's shuffles twice, and needs free CPUs to
build a Ray Dataset that would be thrown away.
"""

from collections import defaultdict
from typing import Any

import ray
from pyspark.sql import DataFrame

from orca.data._blocks.owner_pool import Node, OwnerPool, prefer_compute_nodes
from orca.data._blocks.transfer import Partitions, run_spark_job
from ray_context.spark import executors, session

_FETCHES_PER_NODE = 4
# raydp hands over a partition as one object, which must fit its executor's heap and the store.
_MAX_PARTITION_BYTES = 128 << 20


def try_store_through_raydp(
    df: DataFrame, names: list[str], pool: OwnerPool, nodes: list[Node]
) -> Partitions | None:
    """Stores the DataFrame's partitions, or returns None if one is too large for raydp."""
    spark = session.jvm().org.apache.spark
    writer, level = spark.sql.raydp.ObjectStoreWriter, spark.storage.StorageLevel.MEMORY_AND_DISK()
    sc = df.sparkSession.sparkContext
    rdd = run_spark_job(sc, lambda: writer.prepareRecoverableRDD(df._jdf, level))
    rdd_id, schema, agent_url = rdd.rddId(), rdd.schemaJson(), rdd.driverAgentUrl()
    try:
        executor_ids = list(rdd.locations())  # the executor that has cached each partition
        if any(_cached_bytes(rdd_id, i) > _MAX_PARTITION_BYTES for i in range(len(executor_ids))):
            return None
        live_executors = executors.list_live(sc)
        hosts = {executor.id: executor.host for executor in live_executors}
        targets: list[Node] = []
        fetches: list[Any] = []
        fetches_by_node = defaultdict[Node, list[Any]](list)
        for index, executor_id in enumerate(executor_ids):
            on_same_host = [node for node in nodes if node.ip == hosts.get(executor_id)]
            candidates = prefer_compute_nodes(on_same_host or nodes)
            target = candidates[index % len(candidates)]
            if len(fetches_by_node[target]) >= _FETCHES_PER_NODE:
                ray.get(fetches_by_node[target][-_FETCHES_PER_NODE])
            fetch = pool.owner_on(target).store_from_raydp.remote(
                names, f"raydp-executor-{executor_id}", rdd_id, index, schema, agent_url
            )
            targets.append(target)
            fetches.append(fetch)
            fetches_by_node[target].append(fetch)
        return list(zip(targets, ray.get(fetches), strict=True))  # Each fetch has its own timeout.
    finally:
        writer.releaseRecoverableRDD(rdd_id)


def _cached_bytes(rdd_id: int, partition: int) -> int:
    spark = session.jvm().org.apache.spark
    master = spark.SparkEnv.get().blockManager().master()
    block = master.getLocationsAndStatus(spark.storage.RDDBlockId(rdd_id, partition), "")
    if block.isEmpty():
        return 0
    status = block.get().status()
    return max(status.memSize(), status.diskSize())

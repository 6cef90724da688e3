"""Whole driver programs, each run in an interpreter of its own by test_lifecycle.py."""

import importlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pyspark
import pytest
import ray
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from orca import OrcaContext, init_orca_context, stop_orca_context
from orca.data import to_blocks
from orca.errors import ContextError, ResourceError
from orca.ray import RayContext
from ray_context.environment import versions
from ray_context.runtime import spark_on_ray
from ray_context.sizing import WorkerShape
from tests.cluster import store
from tests.lifecycle.exposure import folders_of_raylets, is_private
from tests.waiting import eventually

LIBRARIES = "libraries/a_file.py, libraries/archive.zip,libraries/a_package"
SHIPPED = ["file", "zipped", "package"]


def shipped_names(*_):
    return [importlib.import_module(name).NAME for name in ("a_file", "a_zipped", "a_package")]


def on_spark(function):
    return OrcaContext.get_spark_context().parallelize([0], 1).map(function).first()


def on_ray(function):
    task = ray.remote(function).options(runtime_env=RayContext.get().cluster.worker_env)
    return ray.get(task.remote(), timeout=60)


def ids(blocks):
    return store.table_of(blocks)["id"].to_pylist()


def running(processes):
    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    return [process for process in processes if is_running(process)]


def descendants():
    return running(psutil.Process().children(recursive=True))


def stop_and_check_that_nothing_remains():
    started = descendants()
    assert started
    stop_orca_context()
    assert running(started) == []
    assert not ray.is_initialized()


def users_session(master="local[2]"):
    # The user's own way to get round the stray python3 in Spark's start script.
    os.environ["SPARK_HOME"] = pyspark.__path__[0]
    return SparkSession.builder.master(master).config("spark.ui.enabled", False).getOrCreate()


def press_ctrl_c_during_a_conversion(spark):
    reached = Path("reached").absolute()

    def stall(batches):
        reached.touch()
        time.sleep(200)
        yield from batches

    def press():
        assert eventually(reached.exists, seconds=60)
        os.killpg(0, signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()
    to_blocks(spark.range(1, numPartitions=1).mapInArrow(stall, "id long"))


def local_then_spark_on_ray():
    environment, handler = dict(os.environ), signal.getsignal(signal.SIGINT)

    sc = init_orca_context(cluster_mode="Local", cores=2, extra_python_lib=LIBRARIES)
    assert init_orca_context(cluster_mode="local", cores=2, extra_python_lib=LIBRARIES) is sc
    with pytest.warns(UserWarning, match="keeps its settings"):
        assert init_orca_context(cluster_mode="local", cores=1) is sc
    with pytest.raises(ContextError, match="stop_orca_context"):
        init_orca_context(runtime="ray")
    with pytest.raises(ContextError, match="without this cluster_mode and conf"):
        init_orca_context(cluster_mode="yarn", conf={"spark.sql.session.timeZone": "Asia/Tokyo"})
    context = RayContext.get(initialize=False)
    assert context.worker_shape(2) == WorkerShape(nodes=1, workers=2, cores=1)
    with pytest.raises(ResourceError, match=r"needs 3 cores.*has 2"):
        context.worker_shape(3)
    assert context.is_local
    assert not ray.is_initialized()

    spark = OrcaContext.get_spark_session()
    assert on_spark(shipped_names) == on_ray(shipped_names) == SHIPPED
    blocks = to_blocks(spark.range(5))
    with pytest.raises(KeyboardInterrupt):
        press_ctrl_c_during_a_conversion(spark)
    df = spark.range(3)
    assert ids(to_blocks(df)) == [0, 1, 2]
    spark.stop()
    assert ids(blocks) == [0, 1, 2, 3, 4]
    with pytest.raises(ContextError, match="session has stopped"):
        to_blocks(df)
    stop_and_check_that_nothing_remains()
    stop_orca_context()
    with pytest.raises(ContextError, match="init_orca_context"):
        OrcaContext.get_spark_session()

    context = init_orca_context(runtime="ray", cores=2, memory="1g", extra_python_lib=LIBRARIES)
    assert context.initialized
    assert context.sc is None
    assert on_spark(shipped_names) == on_ray(shipped_names) == SHIPPED
    assert spark_on_ray.is_raydp(context.sc)
    stop_and_check_that_nothing_remains()
    assert dict(os.environ) == environment
    assert signal.getsignal(signal.SIGINT) is handler


def users_spark_session():
    spark = users_session("local[2,2]")
    context = RayContext.get(initialize=False)
    assert context.worker_shape(1) == WorkerShape(nodes=1, workers=1, cores=2)
    stop_orca_context()

    assert init_orca_context(extra_python_lib=LIBRARIES) is spark.sparkContext
    assert on_spark(shipped_names) == SHIPPED
    failed = Path("failed").absolute()

    def fail_once_after_most_rows(batches):
        for batch in batches:
            if batch["id"][0].as_py() > 150_000 and not failed.exists():
                failed.touch()
                raise ValueError("the first attempt")
            yield batch

    df = spark.range(200_000, numPartitions=1).mapInArrow(fail_once_after_most_rows, "id long")
    assert ids(to_blocks(df)) == list(range(200_000))
    assert failed.exists()

    cached = spark.range(3).cache()
    before = to_blocks(cached)
    stop_orca_context()
    assert not ray.is_initialized()
    assert spark.range(7).count() == 7
    after = to_blocks(cached)
    assert after is not before
    assert ids(after) == [0, 1, 2]


def waits_to_be_ended(runtime):
    init_orca_context(runtime=runtime, cores=1, memory="1g")
    OrcaContext.get_spark_session()
    assert on_ray(lambda: 1) == 1
    started = descendants()
    bystander = subprocess.Popen(
        ["sleep", "300"], start_new_session=True, stdout=subprocess.DEVNULL
    )
    print(bystander.pid, *(process.pid for process in started), flush=True)
    time.sleep(300)


def more_cores_than_the_machine_twice_over():
    cores = max(8, os.cpu_count() + 1)
    for memory in (1, 2):
        sc = init_orca_context(cluster_mode="local", cores=cores, memory=f"{memory}g")
        assert sc.master == f"local[{cores},4]"
        assert round(sc._jvm.Runtime.getRuntime().maxMemory() / 2**30) == memory
        assert RayContext.get().worker_shape(cores) == WorkerShape(1, cores, 1)
        assert ray.cluster_resources()["CPU"] == cores
        assert ids(to_blocks(OrcaContext.get_spark_session().range(3))) == [0, 1, 2]
        stop_and_check_that_nothing_remains()


def more_rows_than_the_object_store_holds():
    init_orca_context(cluster_mode="local", cores=2, object_store_memory="100m")
    df = OrcaContext.get_spark_session().range(375_000).withColumn("a", F.array_repeat("id", 100))
    blocks = to_blocks(df)
    assert ray.cluster_resources()["object_store_memory"] == 100 << 20
    assert store.stats().spilled_bytes_total > 0
    assert sum(ray.get(ref).num_rows for ref in blocks.refs) == 375_000
    del blocks
    assert store.drains_to(0)


def zoo_style_from_a_thread():
    with pytest.warns(UserWarning, match="Using 2 cores"):
        sc = init_orca_context()
    context = RayContext(sc=sc, env={"GIVEN": 1}, extra_params={"--resources": '{"disk": 3}'})
    starter = threading.Thread(target=context.init)
    starter.start()
    starter.join()
    assert OrcaContext.get_ray_context() is context
    assert on_ray(lambda: os.environ["GIVEN"]) == "1"
    assert ray.cluster_resources()["disk"] == 3
    assert context.redis_address == ray.get_runtime_context().gcs_address
    with pytest.raises(ContextError, match="Another RayContext"):
        RayContext(sc=sc)
    context.stop()
    assert not context.initialized
    assert OrcaContext.get_sql_context().range(2).count() == 2
    stop_and_check_that_nothing_remains()


def with_log_output():
    OrcaContext.log_output = True
    init_orca_context(cluster_mode="local", cores=1, init_ray_on_spark=True, include_webui=True)
    assert RayContext.get().address_info["webui_url"].startswith("127.0.0.1:")


def spark_that_cannot_start():
    conf = {"spark.driver.extraJavaOptions": "-javaagent:no-such.jar"}
    with pytest.raises(ContextError, match=r"(?s)Spark did not start.*no-such\.jar"):
        init_orca_context(cluster_mode="local", cores=1, conf=conf)
    assert descendants() == []
    with pytest.raises(ContextError, match="No context is active"):
        RayContext.get()

    users_session().stop()
    init_orca_context(runtime="ray", cores=1)
    with pytest.raises(ContextError, match="Restart the interpreter"):
        OrcaContext.get_spark_session()


def spark_lost_behind_its_back():
    jvm = init_orca_context(cluster_mode="local", cores=1)._gateway.proc
    jvm.kill()
    jvm.wait()
    stop_orca_context()

    init_orca_context(runtime="ray", cores=1, memory="1g")
    OrcaContext.get_spark_session().stop()
    assert ids(to_blocks(OrcaContext.get_spark_session().range(3))) == [0, 1, 2]
    stop_and_check_that_nothing_remains()


def users_ray_and_bare_raydp(executor_cpus):
    import raydp

    os.environ.update(versions.checked_spark_environment())
    ray.init(num_cpus=2, include_dashboard=False)
    configs = {"spark.ray.raydp_spark_executor.actor.resource.cpu": executor_cpus}
    spark = raydp.init_spark("users", 1, 2, "1g", configs=configs)
    context = init_orca_context(runtime="ray", extra_python_lib=LIBRARIES)
    assert OrcaContext.get_spark_session() is spark
    assert not spark_on_ray.can_convert(spark.sparkContext)
    assert ids(to_blocks(spark.range(4))) == [0, 1, 2, 3]
    if executor_cpus == "2":
        with pytest.raises(ResourceError, match="0 of Ray's 2 are free"):
            context.worker_shape(1)
    else:
        assert context.worker_shape(1) == WorkerShape(nodes=1, workers=1, cores=1)
        assert on_spark(shipped_names) == on_ray(shipped_names) == SHIPPED
    stop_orca_context()
    assert ray.is_initialized()
    assert spark.range(7).count() == 7


@contextmanager
def cluster_of(*cpus):
    from ray.cluster_utils import Cluster

    with tempfile.TemporaryDirectory() as folder:  # or others would find it as address="auto"
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=cpus[0], include_dashboard=False, temp_dir=folder)
            for count in cpus[1:]:
                cluster.add_node(num_cpus=count)
            yield cluster
        finally:
            cluster.shutdown()


def at_an_address():
    os.environ.update(versions.java_on_path())
    with cluster_of(0, 2, 3) as cluster:
        context = init_orca_context(
            runtime="ray", address=cluster.address, memory="600m", extra_python_lib=LIBRARIES
        )
        assert context.worker_shape(2) == WorkerShape(nodes=2, workers=4, cores=1)
        assert on_spark(shipped_names) == on_ray(shipped_names) == SHIPPED
        df = OrcaContext.get_spark_session().range(100, numPartitions=6)
        assert ids(to_blocks(df)) == list(range(100))
        stop_orca_context()

        context = init_orca_context(runtime="ray", address=cluster.address, cores=3, num_nodes=2)
        with pytest.raises(ResourceError, match="need 6 CPUs"):
            context.worker_shape(1)
        stop_orca_context()
        assert cluster.remaining_processes_alive()


def standalone_without_a_master():
    sizes = {"num_nodes": 2, "cores": 1, "memory": "600m", "driver_memory": "600m"}
    init_orca_context("standalone", extra_python_lib=LIBRARIES, **sizes)
    assert RayContext.get().worker_shape(1) == WorkerShape(nodes=2, workers=2, cores=1)
    assert on_spark(shipped_names) == on_ray(shipped_names) == SHIPPED
    df = OrcaContext.get_spark_session().range(100, numPartitions=6)
    assert ids(to_blocks(df)) == list(range(100))
    assert list(map(is_private, folders_of_raylets())) == [True] * 6  # the head's, and two nodes'
    started = descendants()
    stop_orca_context()
    assert eventually(lambda: not running(started)), running(started)


def at_an_address_where_there_is_no_ray():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ContextError, match=f"No Ray cluster answered at {address}"):
            init_orca_context(runtime="ray", address=address)
    assert descendants() == []


if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)
    globals()[sys.argv[1]](*sys.argv[2:])

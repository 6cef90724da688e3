"""Driver programs that check how Spark is started, and kill parts of it."""

import ipaddress
import secrets
import sys
import threading
import urllib.parse
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from orca import OrcaContext, init_orca_context, stop_orca_context
from orca.data import XShards, to_blocks
from orca.errors import ContextError
from orca.learn.pytorch import Estimator
from ray_context.spark import session as spark

SECRET = f"{secrets.token_hex(8)} \\ó#="
CONF = {"spark.hadoop.fs.azure.account.key.a": SECRET, "plain.key": SECRET}
COLUMNS = {"feature_cols": ["x"], "label_cols": ["y"]}
ENDED = r"JVM has ended by signal 9.*Call init_orca_context\(\)"


def check_start(session):
    """The settings have arrived, no command line has them, and each JVM listens on loopback."""
    hadoop = session.sparkContext._jsc.hadoopConfiguration()
    assert hadoop.get("fs.azure.account.key.a") == session.conf.get("plain.key") == SECRET
    assert session.conf.get("spark.from.defaults") == "kept"
    ports = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            assert SECRET[:16] not in " ".join(process.cmdline()), process.cmdline()
            for link in process.net_connections() if process.name() == "java" else ():
                if link.status == psutil.CONN_LISTEN:
                    address = ipaddress.ip_address(link.laddr.ip.removeprefix("::ffff:"))
                    assert address.is_loopback, (link, process.cmdline())
                    ports.add(link.laddr.port)
    assert urllib.parse.urlsplit(session.sparkContext.uiWebUrl).port in ports


def rows(session):
    return session.range(8, numPartitions=1).selectExpr("array(float(id)) x", "array(float(id)) y")


def kill_python_workers(sc):
    """Leaves Spark an idle, dead worker for each core, for RDDs and for DataFrames."""
    cores = spark.local_cores(sc)

    def meet(items):
        from pyspark import BarrierTaskContext

        BarrierTaskContext.get().barrier()
        return items

    session = OrcaContext.get_spark_session()
    session.range(cores, numPartitions=cores).mapInArrow(meet, "id long", barrier=True).collect()
    sc.parallelize(range(cores), cores).barrier().mapPartitions(meet).collect()
    workers = psutil.Process(sc._gateway.proc.pid).children(recursive=True)
    assert len(workers) > 2 * cores
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            worker.kill()


def kill_jvm(sc):
    sc._gateway.proc.kill()
    sc._gateway.proc.wait()


def local():
    sc = init_orca_context(cluster_mode="local", cores=5, memory="1500m", conf=CONF)
    session = OrcaContext.get_spark_session()
    check_start(session)
    assert round(sc._jvm.Runtime.getRuntime().maxMemory() / (500 << 20)) == 3
    assert sc._jsc.sc().env().securityManager().isAuthenticationEnabled()

    estimator = Estimator.from_torch(
        model=lambda config: torch.nn.Linear(1, 1),
        optimizer=lambda model, config: torch.optim.SGD(model.parameters(), 0.01),
        loss=torch.nn.MSELoss(),
    )
    kill_python_workers(sc)
    assert spark.retry_after_dead_workers(sc, sc.parallelize([1], 1).map(str).collect) == ["1"]
    assert estimator.fit(rows(session), **COLUMNS)[0]["num_samples"] == 8

    attempts = Path("attempts").absolute()

    def fail(_):
        with attempts.open("a") as file:
            file.write("x")
        raise ValueError("the user's own error")

    with pytest.raises(Exception, match="the user's own error"):
        spark.retry_after_dead_workers(sc, sc.parallelize([1], 1).map(fail).collect)
    assert attempts.read_text() == "xxxx"

    df, shards = rows(session), XShards.partition({"x": torch.ones(2).numpy()}, 1)
    threading.Timer(1, kill_jvm, [sc]).start()
    for call in (
        lambda: sc._jvm.Thread.sleep(60_000),  # it dies in the middle of this one
        df.count,
        shards.collect,
        lambda: to_blocks(df),
        lambda: estimator.fit(df, **COLUMNS),
        lambda: estimator.evaluate(df, **COLUMNS),
        lambda: estimator.predict(df, feature_cols=["x"]),
        lambda: XShards.partition({"x": torch.ones(2).numpy()}, 1),
    ):
        with pytest.raises(ContextError, match=ENDED):
            call()

    sc = init_orca_context(cluster_mode="local", cores=1, conf={"spark.authenticate": False})
    assert not sc._jsc.sc().env().securityManager().isAuthenticationEnabled()
    assert estimator.fit(rows(OrcaContext.get_spark_session()), **COLUMNS)[0]["epoch"] == 2
    kill_jvm(sc)
    stop_orca_context()
    assert init_orca_context(cluster_mode="local", cores=1).range(3).count() == 3


def on_ray():
    arguments = {"runtime": "ray", "cores": 1, "memory": "600m", "conf": CONF}
    init_orca_context(**arguments)
    session = OrcaContext.get_spark_session()
    assert to_blocks(rows(session)).num_rows == 8
    check_start(session)
    kill_jvm(session.sparkContext)
    with pytest.raises(ContextError, match=ENDED):
        rows(session)
    init_orca_context(**arguments)
    assert rows(OrcaContext.get_spark_session()).count() == 8


if __name__ == "__main__":
    globals()[sys.argv[1]]()

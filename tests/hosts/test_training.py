"""One context on a standalone cluster of two hosts, with the driver on a third."""

import importlib
import os
import socket
import sys
from collections import Counter
from subprocess import PIPE, STDOUT
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
import ray
from pyspark import BarrierTaskContext
from ray.experimental import get_object_locations
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from learn.data.block_reader import BlockReader
from learn.data.plan import BatchPlan
from orca import OrcaContext, init_orca_context, stop_orca_context
from orca.data import to_blocks
from tests.conformance import reference
from tests.conformance.kits import KITS
from tests.conformance.reference import FEATURES, assert_close, descend, frame, problem
from tests.hosts.conftest import CONF, SMALL
from tests.hosts.network import DRIVER_IP, are_free_of_ray

pytestmark = pytest.mark.hosts
COLUMNS = {"feature_cols": FEATURES, "label_cols": ["y"]}
BY_NAME = {kit.id: kit.values[0] for kit in KITS}


@pytest.fixture(scope="module")
def spark(hosts, master, tmp_path_factory):
    library = tmp_path_factory.mktemp("library") / "shipped.py"
    library.write_text("ANSWER = 42")
    init_orca_context("standalone", master=master, conf=CONF, extra_python_lib=library, **SMALL)
    try:
        OrcaContext.get_ray_context()
        yield OrcaContext.get_spark_session()
        assert all(host.traces_of_ray() for host in hosts)
    finally:
        stop_orca_context()
    assert are_free_of_ray(hosts)


def live_nodes():
    return {node["NodeManagerAddress"]: node for node in ray.nodes() if node["Alive"]}


def check_training(kit, spark, workers_per_node):
    x, y, weights = problem(61, "bce")
    df = frame(spark, x, y, [0, 30, 1, 30])
    estimator = kit.linear(weights, "bce", workers=workers_per_node, metrics=["accuracy"], seed=7)
    kit.fit(estimator, df, epochs=2, batch_size=7, **COLUMNS)

    plans = [BatchPlan(rows=61, batch_size=7, shuffle=True, seed=7, epoch=e) for e in range(2)]
    batches = [w.rows[batch] for plan in plans for w in plan.windows() for batch in w.batches]
    expected = descend(weights, x, y, "bce", batches)
    assert_close(kit.weights(estimator), expected)
    return estimator, df, x @ expected[0] + expected[1], y


def test_each_executor_has_a_node_of_its_size_and_the_driver_has_no_cpus(spark, hosts):
    cpus = {ip: node["Resources"].get("CPU", 0) for ip, node in live_nodes().items()}
    assert cpus == {DRIVER_IP: 0, hosts[0].ip: 2, hosts[1].ip: 2}
    context = OrcaContext.get_ray_context()
    assert (context.num_ray_nodes, context.ray_node_cpu_cores, context.is_local) == (2, 2, False)


def test_every_task_slot_stays_free(spark):
    def meet(_):
        BarrierTaskContext.get().barrier()
        return [socket.gethostname()]

    names = spark.sparkContext.parallelize(range(4), 4).barrier().mapPartitions(meet).collect()
    assert Counter(names) == {"host-2": 2, "host-3": 2}


def test_extra_python_lib_reaches_spark_and_ray_on_every_host(spark, hosts):
    def look(*_):
        name = socket.gethostname()
        return name, socket.gethostbyname(name), importlib.import_module("shipped").ANSWER

    expected = {(host.name, "127.0.1.1", 42) for host in hosts}
    assert set(spark.sparkContext.parallelize(range(4), 4).map(look).collect()) == expected
    places = [NodeAffinitySchedulingStrategy(live_nodes()[h.ip]["NodeID"], False) for h in hosts]
    tasks = [ray.remote(look).options(scheduling_strategy=place).remote() for place in places]
    assert set(ray.get(tasks, timeout=60)) == expected


def makers_of_blocks_stored_where_made(spark, hosts):
    def sign(batches):
        for batch in batches:
            yield batch.from_pydict({"maker": [socket.gethostname()] * len(batch)})

    blocks = to_blocks(spark.range(400_000, numPartitions=4).mapInArrow(sign, "maker string"))
    names = {live_nodes()[host.ip]["NodeID"]: host.name for host in hosts}
    # Asked about several owners' objects at once, Ray has a race that can abort the process.
    places = {ref: get_object_locations([ref])[ref] for ref in blocks.refs}
    stores = [[names.get(node) for node in places[ref]["node_ids"]] for ref in blocks.refs]
    assert stores == [block["maker"].unique().to_pylist() for block in ray.get(list(blocks.refs))]
    return {name for (name,) in stores}


def test_rows_go_into_the_store_of_the_executor_that_made_them(spark, hosts):
    assert makers_of_blocks_stored_where_made(spark, hosts) == {host.name for host in hosts}


def test_the_token_guards_the_cluster_and_is_in_no_command_line(spark, hosts):
    (raylet,) = hosts[0].processes("--raylet_socket_name")
    token = raylet.environ()["RAY_AUTH_TOKEN"]
    assert len(token) >= 32
    assert "RAY_AUTH_TOKEN" not in os.environ
    lines = (" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
    assert not any(token in line for line in lines)

    address = f"--address={OrcaContext.get_ray_context().redis_address}"
    wrong = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0" * len(token)}
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", address]
    stranger = hosts[0].start(*command, env=wrong, stdout=PIPE, stderr=STDOUT, text=True)
    assert "AuthenticationError" in stranger.communicate(timeout=120)[0]


def test_a_worker_keeps_its_own_rows_of_blocks_on_the_other_host(spark, hosts):
    blocks = to_blocks(spark.range(1000, numPartitions=4))
    refs, rows, remote_blocks = list(blocks.refs), blocks.block_rows, blocks.remote_blocks
    plan = BatchPlan(rows=1000, batch_size=10, shuffle=True, rank=1, workers=2)
    own = plan.own_rows(0, 1000)

    def read_in_two_windows():
        watched = mock.Mock(wraps=remote_blocks)
        reader = BlockReader(refs, rows, ["id"], SimpleNamespace(fetch=ray.get), watched)
        read = [reader.read(own[first::2], plan)["id"].to_pylist() for first in (0, 1)]
        return read, watched.store_locally.call_count

    there = NodeAffinitySchedulingStrategy(live_nodes()[hosts[0].ip]["NodeID"], False)
    task = ray.remote(read_in_two_windows).options(scheduling_strategy=there)
    assert ray.get(task.remote(), timeout=60) == ([own[::2].tolist(), own[1::2].tolist()], 2)


@pytest.mark.parametrize(
    ("name", "workers_per_node"),
    [
        ("keras", 1),
        ("keras", 2),
        ("keras on tf2", 1),
        ("torch", 2),
        pytest.param("tf_keras on horovod", 1, marks=pytest.mark.horovod),
        pytest.param("torch on horovod", 2, marks=pytest.mark.horovod),
        pytest.param("torch", 1, marks=pytest.mark.smoke),
    ],
)
def test_training_across_hosts_gives_the_single_process_answer(spark, name, workers_per_node):
    kit = BY_NAME[name].load()
    estimator, df, logits, y = check_training(kit, spark, workers_per_node)
    assert kit.evaluate(estimator, df, batch_size=10, **COLUMNS) == pytest.approx(
        {
            "loss": reference.loss_and_slope("bce", logits, y)[0],
            "accuracy": reference.METRICS["accuracy"](y, logits[:, 0]),
        },
        rel=1e-5,
    )


def test_arrays_and_files_that_only_the_driver_has_reach_other_hosts(spark, tmp_path):
    kit, (x, y, weights) = BY_NAME["torch"].load(), problem(22)
    estimator = kit.linear(weights, "mse", workers=1)
    kit.fit(estimator, (x, y), batch_size=7, shuffle=False)
    trained, bias = descend(weights, x, y, "mse", reference.in_order(22, 7))
    estimator.save(tmp_path / "model.pt")

    loaded = kit.linear(np.zeros((3, 1)), "mse", workers=1)
    loaded.load(tmp_path / "model.pt")
    rows = loaded.predict(frame(spark, x, y).coalesce(1), feature_cols=FEATURES).collect()
    on_spark = np.ravel([row.prediction for row in rows])
    assert_close([loaded.predict(x), on_spark], [x @ trained[:, 0] + bias] * 2)


def test_a_node_dies_with_its_executor_and_the_replacement_gets_one(spark, hosts):
    (executor,), lost = hosts[0].executors(), live_nodes()[hosts[0].ip]["NodeID"]
    executor.kill()
    assert are_free_of_ray(hosts[:1])

    check_training(BY_NAME["torch"].load(), spark, 1)
    assert hosts[0].executors() != [executor]
    assert lost not in {node["NodeID"] for node in ray.nodes() if node["Alive"]}

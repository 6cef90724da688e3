"""runtime="ray" at the address of a cluster on the two hosts, with Spark on it through raydp."""

import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
from ray._raylet import AuthenticationTokenLoader

from orca import OrcaContext, init_orca_context, stop_orca_context
from ray_context.runtime.processes import ChildProcesses
from ray_context.spark import executors
from tests.hosts.conftest import CONF, free_port
from tests.hosts.network import DRIVER_IP
from tests.hosts.test_training import BY_NAME, check_training, makers_of_blocks_stored_where_made
from tests.waiting import eventually

pytestmark = pytest.mark.hosts
START = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block"]
START += ["--object-store-memory=200000000"]


@pytest.fixture
def address(hosts, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    port = free_port()
    with ExitStack() as life:
        AuthenticationTokenLoader.instance().reset_cache()
        life.callback(AuthenticationTokenLoader.instance().reset_cache)
        launch = ChildProcesses()
        for host in hosts:  # Ray makes the head's temporary folder on every node
            life.callback(shutil.rmtree, f"{host.root}{launch.folder}", ignore_errors=True)
        life.callback(launch.close)
        log = life.enter_context((tmp_path / "ray.log").open("ab"))

        def await_nodes(count):
            def have_started():
                return (tmp_path / "ray.log").read_text().count("Ray runtime started") == count

            assert eventually(have_started, 120), (tmp_path / "ray.log").read_text()

        head = ["--head", f"--node-ip-address={DRIVER_IP}", f"--port={port}", "--num-cpus=0"]
        head += ["--include-dashboard=false", f"--temp-dir={launch.folder}"]
        with launch.starting({"PYTHONUNBUFFERED": "1"}):  # marks them, so that they all end
            life.callback(subprocess.Popen([*START, *head], stdout=log, stderr=log).poll)
            await_nodes(1)
            for host in hosts:
                own = [f"--address={DRIVER_IP}:{port}", "--num-cpus=1", "--memory=1000000000"]
                host.start(*START, *own, stdout=log, stderr=log)
        await_nodes(3)
        life.callback(stop_orca_context)
        yield f"{DRIVER_IP}:{port}"


def test_spark_on_ray_converts_on_each_host_and_trains_across_them(address, hosts):
    context = init_orca_context(runtime="ray", address=address, memory="600m", conf=CONF)
    assert (context.num_ray_nodes, context.ray_node_cpu_cores) == (2, 1)
    spark = OrcaContext.get_spark_session()
    assert spark.sparkContext.master.startswith("ray://")
    assert eventually(lambda: len(executors.list_live(spark.sparkContext)) == 2, 60)
    assert makers_of_blocks_stored_where_made(spark, hosts) == {host.name for host in hosts}
    check_training(BY_NAME["torch"].load(), spark, 1)

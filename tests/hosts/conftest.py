import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pyspark
import pytest

from tests.cluster.conftest import SPARK_CONF
from tests.conftest import BRIEF_JVM
from tests.hosts import network
from tests.hosts.network import DRIVER_IP
from tests.waiting import eventually

SPARK_HOME = Path(pyspark.__path__[0])
CONF = {**SPARK_CONF, "spark.driver.host": DRIVER_IP, "spark.executor.extraJavaOptions": BRIEF_JVM}
SMALL = {"num_nodes": 2, "cores": 2, "memory": "600m", "driver_memory": "600m"}


@pytest.fixture(scope="package")
def hosts():
    if os.geteuid() != 0:
        (pytest.fail if "CI" in os.environ else pytest.skip)("network namespaces need root")
    with pytest.MonkeyPatch.context() as patch, network.two_hosts() as made:
        for name in network.UNSET:
            patch.delenv(name, raising=False)
        yield made


@pytest.fixture(scope="package")
def master(hosts, tmp_path_factory):
    """The address of a standalone master on this machine, which has a worker on each host."""
    port, logs = free_port(), tmp_path_factory.mktemp("standalone")
    url = f"spark://{DRIVER_IP}:{port}"
    scala = next(SPARK_HOME.glob("jars/spark-core_*")).name.split("_")[1].partition("-")[0]
    env = {
        "SPARK_HOME": str(SPARK_HOME),
        "SPARK_SCALA_VERSION": scala,
        "SPARK_DAEMON_JAVA_OPTS": BRIEF_JVM,
        "SPARK_DAEMON_MEMORY": "256m",
        "SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false",
    }

    def daemon(name, ip, *arguments):
        main = f"org.apache.spark.deploy.{name.lower()}.{name}"
        return [SPARK_HOME / "bin/spark-class", main, "--host", ip, "--webui-port", "0", *arguments]

    with ExitStack() as life:
        log = life.enter_context((logs / "daemons.log").open("ab"))
        streams = {"stdout": log, "stderr": log}
        own_env = {**os.environ, **env, "SPARK_LOCAL_IP": DRIVER_IP}
        command = daemon("Master", DRIVER_IP, "--port", str(port))
        life.callback(life.enter_context(subprocess.Popen(command, env=own_env, **streams)).kill)
        for host in hosts:
            sizes = ["--cores", "2", "--memory", "2g", "--work-dir", "/tmp/work", url]
            host.start(*daemon("Worker", host.ip, *sizes), env=env, **streams)

        def have_registered():
            # The master's own line proves nothing, since it turns workers away while it starts.
            return Path(log.name).read_text().count("Successfully registered with") >= len(hosts)

        assert eventually(have_registered, 120), Path(log.name).read_text()
        yield url


@pytest.fixture
def submit(master, tmp_path):
    """Starts a function of programs.py under spark-submit, on the standalone cluster."""
    with ExitStack() as life:

        def submit(program, conf=()):
            settings = {**CONF, "spark.executor.memory": "600m", **dict(conf)}
            command = [SPARK_HOME / "bin/spark-submit", "--master", master]
            for key, value in settings.items():
                command += ["--conf", f"{key}={value}"]
            driver = subprocess.Popen(
                [*command, Path(__file__).with_name("programs.py"), program.__name__],
                cwd=tmp_path,
                env={**os.environ, "PYSPARK_PYTHON": sys.executable, "SPARK_HOME": str(SPARK_HOME)},
                stdout=subprocess.PIPE,
                stderr=life.enter_context((tmp_path / "driver.log").open("w")),
                text=True,
                start_new_session=True,
            )
            life.enter_context(driver)
            life.callback(_kill_group, driver.pid)
            return driver

        yield submit


def free_port():
    with socket.create_server((DRIVER_IP, 0)) as probe:
        return probe.getsockname()[1]


def _kill_group(leader):
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)

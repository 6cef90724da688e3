import os
import subprocess
from contextlib import ExitStack

import psutil
import pytest

from orca import stop_orca_context
from tests.ray_context.modes.kubernetes import nodes
from tests.ray_context.modes.kubernetes.api_server import ApiServer


@pytest.fixture(autouse=True)
def no_other_cluster(monkeypatch, tmp_path):
    """The client must not find the credentials or the proxy of whoever runs the tests."""
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(("KUBERNETES_", "PYSPARK_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    monkeypatch.setenv("SPARK_LOCAL_IP", nodes.IP)
    quick = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"  # these JVMs live for seconds
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", f"-Dkubernetes.auth.tryServiceAccount=false {quick}")


@pytest.fixture
def serve():
    """Starts an API server whose pods go to a node. No process may outlast the test."""
    before = set(psutil.Process().children(recursive=True))
    with ExitStack() as stack:

        def start(node):
            server = stack.enter_context(ApiServer(node))
            stack.callback(node.close)
            return server

        yield start
        stop_orca_context()
    new = set(psutil.Process().children(recursive=True)) - before
    assert not [process for process in new if process.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture
def local_node(tmp_path):
    if subprocess.run(["unshare", "--uts", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("running a pod's container needs the right to make namespaces")
    node = nodes.Local(tmp_path)
    yield node
    print(node.output())

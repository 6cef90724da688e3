"""Runs a real Spark against a fake Kubernetes API server on loopback."""

import json
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import ray

from orca import OrcaContext, init_orca_context, stop_orca_context
from ray_context.environment import versions
from ray_context.errors import ContextError, ResourceError
from ray_context.modes.kubernetes import api
from ray_context.spark import executors
from tests.ray_context.modes.kubernetes import job, nodes
from tests.ray_context.modes.kubernetes.api_server import NAMESPACE, TOKEN

pytestmark = pytest.mark.slow

IMAGE = "example.invalid/spark-orca:1"
ACCOUNT = {
    "spark.kubernetes.namespace": NAMESPACE,
    "spark.kubernetes.authenticate.oauthToken": TOKEN,
    "spark.ui.enabled": "false",
}
UNSCHEDULABLE = {
    "phase": "Pending",
    "conditions": [
        {
            "type": "PodScheduled",
            "status": "False",
            "reason": "Unschedulable",
            "message": "0/3 nodes are available: 3 Insufficient memory.",
        }
    ],
}
NO_IMAGE = {
    "phase": "Pending",
    "containerStatuses": [{"state": {"waiting": {"reason": "ImagePullBackOff"}}}],
}


def start(server, conf=None, **arguments):
    return init_orca_context(
        cluster_mode="k8s-client",
        master=f"k8s://{server.url}",
        container_image=IMAGE,
        conf={**ACCOUNT, **(conf or {})},
        **arguments,
    )


def shared_memory(pod):
    mounts = pod["spec"]["containers"][0]["volumeMounts"]
    names = [mount["name"] for mount in mounts if mount["mountPath"] == "/dev/shm"]
    return [volume["emptyDir"] for volume in pod["spec"]["volumes"] if volume["name"] in names]


def test_pods_have_the_requested_sizes_and_the_error_says_why_they_did_not_start(
    serve, monkeypatch
):
    wait = executors.wait_for  # a start_timeout this short would end a slow JVM's start too
    monkeypatch.setattr(executors, "wait_for", lambda sc, count, seconds: wait(sc, count, 6))
    server = serve(nodes.Scripted(UNSCHEDULABLE, NO_IMAGE))
    own = {"name": socket.gethostname(), "uid": "of-the-notebook"}
    ready = {"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]}
    notebook = {"apiVersion": "v1", "kind": "Pod", "metadata": own, "status": ready}
    server.objects["pods", own["name"]] = notebook

    with pytest.raises(ResourceError, match="Only 0 of 2") as caught:
        start(server, num_nodes=2, cores=3, memory="4g", object_store_memory="1g")

    assert "3 Insufficient memory" in str(caught.value)
    assert "ImagePullBackOff (no message). Check container_image" in str(caught.value)
    assert list(server.objects.values()) == [notebook]
    assert len(server.pods("executor")) == 2
    for pod in server.pods("executor"):
        (container,) = pod["spec"]["containers"]
        assert container["image"] == IMAGE
        assert "_SPARK_AUTH_SECRET" in {variable["name"] for variable in container["env"]}
        # The heap, a tenth of it, the store, Ray's daemons and a worker for each core.
        size = f"{4096 + 410 + 1024 + 512 + 3 * 1024}Mi"
        assert container["resources"]["requests"] == {"cpu": "3", "memory": size}
        assert container["resources"]["limits"] == {"memory": size}
        assert shared_memory(pod) == [{"medium": "Memory", "sizeLimit": "1536Mi"}]
        assert [owner["uid"] for owner in pod["metadata"]["ownerReferences"]] == [own["uid"]]


def test_pods_that_fail_until_spark_gives_up(serve, tmp_path, monkeypatch):
    mount, volume = {"name": "own", "mountPath": "/dev/shm"}, {"medium": "Memory"}
    spec = {
        "containers": [{"volumeMounts": [mount]}],
        "volumes": [{"name": "own", "emptyDir": volume}],
    }
    (tmp_path / "pod.json").write_text(
        json.dumps({"apiVersion": "v1", "kind": "Pod", "spec": spec})
    )
    template = f"spark.kubernetes.executor.podTemplateFile {tmp_path / 'pod.json'}"
    (tmp_path / "spark-defaults.conf").write_text(template)
    monkeypatch.setenv("SPARK_CONF_DIR", str(tmp_path))
    server = serve(nodes.Scripted(nodes.ended(127)))

    with pytest.raises(ContextError, match=r"Spark gave up.*exit status 127.*kubectl logs"):
        start(server)

    assert len(server.pods("executor")) > 1
    assert shared_memory(server.pods("executor")[0]) == [volume]
    assert not server.objects


def test_a_wrong_account_or_address_creates_no_pod(serve):
    server = serve(nodes.Scripted(UNSCHEDULABLE))
    with pytest.raises(ContextError, match="does not accept the credentials"):
        start(server, {"spark.kubernetes.authenticate.oauthToken": "expired"})
    assert not server.created

    init_orca_context(cluster_mode="local", cores=1)  # one JVM for the other refusals
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for url, conf, message in [
            (server.url, {"spark.kubernetes.namespace": "theirs"}, "list pods in the namespace"),
            (f"{server.url}/elsewhere", {}, "another kind of server"),
            (f"http://127.0.0.1:{closed.getsockname()[1]}", {}, "refused.*kubectl cluster-info"),
        ]:
            given = {**ACCOUNT, "spark.master": f"k8s://{url}", **conf}
            with api.pods(given) as pods, pytest.raises(ContextError, match=message):
                pods.named("any")


@pytest.mark.hosts
def test_a_client_runs_ray_in_a_pod_on_the_shipped_python(serve, local_node, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nMARK=shipped exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    with tarfile.open(archive := tmp_path / "my env [1], #2.tar.gz", "w:gz") as tar:
        tar.add(python, "bin/python")
    server = serve(local_node)

    start(server, cores=1, memory="512m", penv_archive=archive, init_ray_on_spark=True)

    ray.cloudpickle.register_pickle_by_value(job)
    report = ray.get(ray.remote(job.describe_worker).remote(), timeout=60)
    (pod,) = server.pods("executor")
    assert (report["host"], report["mark"]) == (pod["spec"]["hostname"], "shipped")
    assert report["shared"] >= 100 << 20
    assert OrcaContext.get_spark_session().range(10).count() == 10
    stop_orca_context()
    assert not server.objects


@pytest.mark.hosts
def test_a_submitted_driver_runs_in_a_pod_with_little_shared_memory(serve, local_node, tmp_path):
    server = serve(local_node)
    (tmp_path / "token").write_text(TOKEN)
    conf = {
        "spark.kubernetes.container.image": IMAGE,
        "spark.kubernetes.namespace": NAMESPACE,
        "spark.kubernetes.driver.master": server.url,
        "spark.kubernetes.authenticate.submission.oauthToken": TOKEN,
        "spark.kubernetes.authenticate.driver.mounted.oauthTokenFile": tmp_path / "token",
        "spark.executor.memory": "600m",
    }
    submit = Path(versions.checked_spark_environment()["SPARK_HOME"], "bin", "spark-submit")
    command = [submit, "--master", f"k8s://{server.url}", "--deploy-mode", "cluster"]
    command += [f"--conf={key}={value}" for key, value in conf.items()]

    subprocess.run([*command, f"local://{job.__file__}", tmp_path / "out"], check=True, timeout=240)

    (driver,), (pod,) = server.pods("driver"), server.pods("executor")
    assert server.objects["pods", driver["metadata"]["name"]]["status"]["phase"] == "Succeeded"
    report = json.loads((tmp_path / "out").read_text())
    assert report["host"] == pod["spec"]["hostname"]
    assert report["shared"] >= 100 << 20
    assert shared_memory(driver) == []
    limit = pod["spec"]["containers"][0]["resources"]["limits"]["memory"]
    assert limit == f"{600 + 384 + 300 + 512 + 1024}Mi"
    assert (
        "The driver's pod has 409 MiB"
        in (tmp_path / f"{driver['metadata']['name']}.log").read_text()
    )
    assert ("pods", pod["metadata"]["name"]) not in server.objects

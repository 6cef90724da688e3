import warnings

import pytest

from orca import init_orca_context
from ray_context.errors import ContextError
from ray_context.modes.kubernetes import session as kubernetes
from ray_context.spark import probe, session

VOLUME = "spark.kubernetes.executor.volumes.emptyDir.own.mount.path"
TEMPLATE = "spark.kubernetes.executor.podTemplateFile"
VALID = {"cluster_mode": "k8s", "master": "k8s://127.0.0.1:6443", "container_image": "spark"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"master": None}, "needs the address of its API server.*kubectl cluster-info"),
        ({"master": "https://127.0.0.1:6443"}, "is not the address"),
        ({"master": "k8s://"}, "is not the address"),
        ({"master": "k8s://ftp://127.0.0.1"}, "is not the address"),
        ({"master": "k8s://https://127.0.0.1:port"}, "is not the address"),
        ({"container_image": None}, "Pass container_image="),
        ({"cluster_mode": "k8s-cluster"}, "spark-submit --master k8s://.* --deploy-mode cluster"),
        ({"penv_archive": "no such.tar.gz"}, "is not a file"),
        ({"extra_executor_memory_for_ray": "100m"}, "leaves Ray 100 MiB"),
        (
            {"conf": {"spark.kubernetes.allocation.pods.allocator": "statefulset"}},
            "Unset that setting",
        ),
    ],
)
def test_bad_arguments_are_refused_before_spark_starts(monkeypatch, arguments, message):
    monkeypatch.setattr(session, "start", lambda *args, **kwargs: pytest.fail("Spark started"))
    with pytest.raises(ContextError, match=message):
        init_orca_context(**{**VALID, **arguments})


def test_a_master_without_a_scheme_is_https():
    assert kubernetes.master_url("k8s://api:443") == "k8s://https://api:443"
    assert kubernetes.master_url("k8s://http://api:8001") == "k8s://http://api:8001"


@pytest.mark.parametrize(("path", "is_added"), [("/dev/shm/", False), ("/data", True)])
def test_a_volume_of_the_users_is_kept(path, is_added):
    assert bool(kubernetes.shared_memory_conf({VOLUME: path}, 1 << 30)) == is_added


@pytest.mark.parametrize(
    ("text", "is_added"),
    [
        ("volumeMounts:\n- mountPath: /dev/shm\n  name: own\n", False),
        ("volumeMounts: [{name: own, mountPath: '/dev/shm/'}]", False),
        ("volumeMounts:\n# - mountPath: /dev/shm\n- mountPath: /dev/shm/data\n", True),
    ],
)
def test_a_volume_in_a_pod_template_is_kept(tmp_path, text, is_added):
    (tmp_path / "pod.yaml").write_text(text)
    conf = {TEMPLATE: f"file://{tmp_path}/pod.yaml"}
    assert bool(kubernetes.shared_memory_conf(conf, 1 << 30)) == is_added


def test_a_template_that_cannot_be_read_is_trusted():
    assert kubernetes.shared_memory_conf({TEMPLATE: "s3a://bucket/pod.yaml"}, 1 << 30) == {}


@pytest.mark.parametrize(
    ("route", "conf", "expected"),
    [
        ("192.0.2.7", {}, {"spark.driver.host": "192.0.2.7"}),
        ("192.0.2.7", {"spark.driver.host": "notebook.team.svc"}, {}),
        ("127.0.0.1", {}, {}),
    ],
)
def test_the_driver_is_named_by_its_address_toward_the_server(monkeypatch, route, conf, expected):
    for name in ("SPARK_LOCAL_IP", "SPARK_LOCAL_HOSTNAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(probe, "address_toward", {"api": route}.__getitem__)
    assert kubernetes.driver_host_conf({"spark.master": "k8s://https://api:1", **conf}) == expected


def test_a_small_driver_pod_is_warned_of():
    with pytest.warns(UserWarning, match="has 1638 MiB.*memoryOverhead=2048m"):
        kubernetes.check_driver_memory({"spark.driver.memory": "4g"})
    with warnings.catch_warnings(action="error"):
        kubernetes.check_driver_memory({"spark.driver.memoryOverhead": "2g"})
        kubernetes.check_driver_memory({"spark.driver.memory": "8g"})

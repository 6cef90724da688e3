import pytest

from ray_context.runtime import memory

MIB = 1 << 20


@pytest.mark.parametrize(
    ("given", "left"),
    [
        ({}, 0),
        ({"spark.executor.memory": "10g", "spark.executor.memoryOverhead": "4096"}, 3072),
        ({"spark.executor.memory": "10g", "spark.executor.memoryOverheadFactor": "0.5"}, 4096),
    ],
)
def test_ray_gets_the_overhead_that_the_jvm_does_not_need(given, left):
    assert memory.left_for_ray(given) == left * MIB


@pytest.mark.parametrize(
    ("free", "is_requested", "expected"),
    [(9000, False, 1000), (1000, False, 450), (1000, True, None), (64, False, None)],
)
def test_two_nodes_on_a_host_share_its_shared_memory(free, is_requested, expected):
    hosts = [("a", 9000 * MIB), ("b", free * MIB), ("b", free * MIB)]
    store = memory.shared_store(1000 * MIB, hosts, is_requested=is_requested)
    assert store == (expected and expected * MIB)


def test_the_store_gets_what_the_workers_leave_but_has_a_minimum():
    ample, tight = (memory.NodeMemory.of(MIB, 2, total=t * MIB, store=None) for t in (8192, 1512))
    assert (ample.store, tight.store) == ((8192 - 512 - 2048) * MIB, 200 * MIB)


def test_the_overhead_factor_of_kubernetes_is_used():
    conf = {"spark.master": "k8s://https://api", "spark.executor.memory": "10g"}
    assert memory.left_for_ray(conf) == 0
    # In cluster mode, spark-submit passes this on to a Python driver.
    conf["spark.kubernetes.memoryOverheadFactor"] = "0.4"
    assert memory.left_for_ray(conf) == 3 << 30

"""From arguments and Spark's settings to executors and their memory."""

import pytest

from orca.errors import ResourceError
from ray_context.modes import spark_conf
from ray_context.runtime import memory
from ray_context.settings import Settings
from ray_context.spark import executors

MIB = 1 << 20


def conf(cores=2, nodes=3, **arguments):
    return spark_conf.from_settings(Settings.parse("spark", cores, nodes, arguments))


@pytest.mark.parametrize(
    ("arguments", "overhead"),
    [
        ({}, 384 + 1024 + 512 + 2 * 1024),
        ({"memory": "10g", "cores": 4}, 1024 + 5120 + 512 + 4 * 1024),
        ({"object_store_memory": "100m"}, 384 + 100 + 512 + 2 * 1024),
        ({"ray_node_cpu_cores": 1}, 384 + 1024 + 512 + 1024),
        ({"extra_executor_memory_for_ray": "3g"}, 384 + 3072),
        ({"conf": {"spark.executor.memory": "8000"}}, 800 + 4000 + 512 + 2 * 1024),
        ({"conf": {"spark.executor.memoryOverhead": "5000m"}}, 5000),
        ({"conf": {"spark.executor.memoryOverheadFactor": "3"}}, 3 * 2048),
    ],
)
def test_rays_memory_is_counted_into_the_container(arguments, overhead):
    result = conf(**arguments)
    assert result["spark.executor.memoryOverhead"] == f"{overhead}m"
    assert result["spark.executor.instances"] == "3"


@pytest.mark.parametrize(
    "arguments",
    [
        {"extra_executor_memory_for_ray": "500m"},
        {"extra_executor_memory_for_ray": "2g", "object_store_memory": "2g"},
    ],
)
def test_a_container_too_small_for_ray_is_refused_with_sizes_that_do(arguments):
    with pytest.raises(ResourceError, match="Ray needs at least") as refusal:
        conf(**arguments)
    advice = str(refusal.value).split('"')[1]
    conf(**{**arguments, "extra_executor_memory_for_ray": advice})


def test_where_spark_has_sized_the_container_only_its_setting_is_advised():
    with pytest.raises(ResourceError, match="Ray needs at least") as refusal:
        conf(conf={memory.OVERHEAD: "1g"}, extra_executor_memory_for_ray="8g")
    assert "extra_executor" not in str(refusal.value)
    conf(conf={memory.OVERHEAD: str(refusal.value).rpartition("=")[2].rstrip(".")})


@pytest.mark.parametrize(
    ("given", "left"),
    [
        ({}, 0),
        ({"spark.executor.memory": "10g", "spark.executor.memoryOverhead": "4096"}, 3072),
        ({"spark.executor.memory": "10g", "spark.executor.memoryOverheadFactor": "0.5"}, 4096),
    ],
)
def test_what_a_live_sessions_container_leaves(given, left):
    assert memory.left_for_ray(given) == left * MIB


@pytest.mark.parametrize(
    ("free", "is_requested", "expected"),
    [(9000, False, 1000), (1000, False, 450), (1000, True, None), (64, False, None)],
)
def test_two_nodes_on_a_host_share_its_shared_memory(free, is_requested, expected):
    hosts = [("a", 9000 * MIB), ("b", free * MIB), ("b", free * MIB)]
    store = memory.shared_store(1000 * MIB, hosts, is_requested=is_requested)
    assert store == (expected and expected * MIB)


def test_the_store_is_what_the_workers_leave_and_never_nothing():
    ample, tight = (memory.NodeMemory.of(MIB, 2, total=t * MIB, store=None) for t in (8192, 1512))
    assert (ample.store, tight.store) == ((8192 - 512 - 2048) * MIB, 200 * MIB)


@pytest.mark.parametrize(
    ("given", "count"),
    [
        ({"master": "yarn", "executor.instances": "5"}, 5),
        ({"cores.max": "8", "executor.cores": "2", "executor.instances": "1"}, 4),
        ({"cores.max": "7", "executor.cores": "2"}, 3),
        ({"master": "yarn"}, 2),
        ({"master": "spark://m:7077"}, None),
        ({"dynamicAllocation.enabled": "True"}, 1),
        ({"dynamicAllocation.enabled": "true", "dynamicAllocation.minExecutors": "4"}, 4),
    ],
)
def test_how_many_executors_spark_has_asked_for(given, count):
    assert (
        executors.requested_count({f"spark.{key}": value for key, value in given.items()}) == count
    )

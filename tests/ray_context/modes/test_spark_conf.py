"""How the context's arguments become the memory overhead of Spark's executors."""

import pytest

from orca.errors import ResourceError
from ray_context.modes import spark_conf
from ray_context.runtime import memory
from ray_context.settings import Settings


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

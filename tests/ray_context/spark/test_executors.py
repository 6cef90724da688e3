import pytest

from ray_context.spark import executors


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

import pytest

from ray_context.errors import ResourceError
from ray_context.modes.yarn import containers


@pytest.mark.parametrize(
    ("mode", "key", "value", "message"),
    [
        ("client", "spark.executor.memoryOverhead", "3073", r"needs 4097 MiB.*Lower memory="),
        ("client", "spark.executor.cores", "5", r"needs 5 cores.*Lower cores="),
        ("cluster", "spark.driver.memory", "4g", r"needs 7168 MiB.*Lower driver_memory="),
        ("cluster", "spark.driver.cores", "5", r"Lower driver_cores="),
    ],
)
def test_containers_larger_than_yarns_largest(mode, key, value, message):
    largest = {"memory": "1g", "memoryOverhead": "3g", "cores": "4"}
    conf = {f"spark.{role}.{k}": v for role in ("driver", "executor") for k, v in largest.items()}
    conf["spark.submit.deployMode"] = mode
    containers.check_fit(conf, 4096, 4)
    with pytest.raises(ResourceError, match=message):
        containers.check_fit({**conf, key: value}, 4096, 4)

"""The transfer tests on raydp's route, and what only holds there."""

import pytest
import ray

from orca.data import to_blocks
from orca.ray import RayContext
from ray_context.runtime import spark_on_ray
from tests.cluster.store import table_of
from tests.cluster.test_transfer import *  # noqa: F403

pytestmark = pytest.mark.slow


@pytest.mark.smoke
def test_raydp_converts_and_its_executors_take_no_cpus(spark):
    assert spark_on_ray.can_convert(spark.sparkContext)
    assert table_of(to_blocks(spark.range(5)))["id"].to_pylist() == [0, 1, 2, 3, 4]
    assert spark_on_ray.held_cpus(spark.sparkContext) == 0
    RayContext.get().cluster.pool.drop_idle()
    assert ray.get(ray.remote(num_cpus=2)(lambda: "both").remote(), timeout=60) == "both"

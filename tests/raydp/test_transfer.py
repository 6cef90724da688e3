"""The transfer tests on raydp's route, and what only holds there."""

import ray

from orca.ray import RayContext
from ray_context.runtime import spark_on_ray
from tests.cluster.test_transfer import *  # noqa: F403


def test_raydp_converts_and_its_executors_take_no_cpus(spark):
    assert spark_on_ray.can_convert(spark.sparkContext)
    assert spark_on_ray.held_cpus(spark.sparkContext) == 0
    RayContext.get().cluster.pool.drop_idle()
    assert ray.get(ray.remote(num_cpus=2)(lambda: "both").remote(), timeout=60) == "both"

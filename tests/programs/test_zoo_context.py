"""Analytics Zoo's way to start and end Spark and Ray."""

import sys

import pytest

from tests.programs.conftest import run

PROGRAM = """
import ray
from orca import init_spark_on_local
from orca.ray import RayOnSparkContext

sc = init_spark_on_local(cores=1, conf={"spark.app.name": "zoo"})
context = RayOnSparkContext(sc, object_store_memory="100m")
context.init()
print(sc.appName, ray.cluster_resources()["CPU"], RayOnSparkContext.get() is context)
context.purge()
print(ray.is_initialized(), sc.range(3).count())
"""


@pytest.mark.slow
def test_ray_is_started_and_purged_beside_a_local_spark():
    assert run(sys.executable, "-c", PROGRAM).split() == ["zoo", "1.0", "True", "False", "3"]

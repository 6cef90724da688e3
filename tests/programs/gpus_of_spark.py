"""Two executors with a GPU each, in name only. Prints what the estimator's workers are shown."""

import json
import os
import sys
from pathlib import Path

import pyspark
import ray
from pyspark.sql import SparkSession

from orca import init_orca_context
from orca.errors import ArgumentError
from orca.learn.pytorch import Estimator

folder = Path(sys.argv[1])
script = folder / "discover.sh"
script.write_text(f"#!/bin/sh\necho '{json.dumps({'name': 'gpu', 'addresses': ['5', '7']})}'\n")
script.chmod(0o700)
os.environ |= {"SPARK_HOME": pyspark.__path__[0], "SPARK_SCALA_VERSION": "2.12"}
os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_WORKER_DIR": str(folder)}
settings = {
    "spark.worker.resource.gpu.discoveryScript": script,
    "spark.worker.resource.gpu.amount": 2,
    "spark.executor.resource.gpu.amount": 1,
    "spark.task.resource.gpu.amount": 1,
    "spark.executor.cores": 1,
    "spark.executor.memory": "512m",
    "spark.cores.max": 2,
    "spark.ui.enabled": "false",
}
SparkSession.builder.master("local-cluster[1,2,1024]").config(map=settings).getOrCreate()
init_orca_context(cluster_mode="spark-submit", object_store_memory="100m")


def hook():
    (folder / f"saw {os.environ['CUDA_VISIBLE_DEVICES']}").touch()


estimator = Estimator.from_torch(
    model=lambda: None, metrics=[lambda a, b: 0], use_gpu=True, initialization_hook=hook
)
print("GPUs:", ray.cluster_resources()["GPU"])
try:
    estimator.evaluate(([1.0], [1.0]))
except ArgumentError as error:
    print(error)

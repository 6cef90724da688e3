"""Starts two executors on a host with two pretended GPUs, and records what each worker sees."""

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

folder, source = Path(sys.argv[1]), sys.argv[2]


def write_script(name, output):
    (folder / name).write_text(f"#!/bin/sh\necho '{output}'\n")
    (folder / name).chmod(0o700)
    return folder / name


os.environ |= {"SPARK_HOME": pyspark.__path__[0], "SPARK_SCALA_VERSION": "2.12"}
os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_WORKER_DIR": str(folder)}
os.environ.pop("CUDA_VISIBLE_DEVICES", None)
if source == "not assigned":
    write_script("nvidia-smi", "5, GPU-five\n7, GPU-seven")
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
    sizes = {"num_nodes": 2, "cores": 1, "memory": "512m", "object_store_memory": "100m"}
    sc = init_orca_context("standalone", conf={"spark.ui.enabled": False}, **sizes)
    assert sc._jsc.sc().env().securityManager().isAuthenticationEnabled()
else:
    # One worker of Spark's divides the GPUs between its executors. Two workers each give both.
    master, amount = ("[1,2,1024]", 1) if source == "assigned" else ("[2,1,512]", 2)
    found = json.dumps({"name": "gpu", "addresses": ["5", "7"]})
    settings = {
        "spark.worker.resource.gpu.discoveryScript": write_script("discover.sh", found),
        "spark.worker.resource.gpu.amount": 2,
        "spark.executor.resource.gpu.amount": amount,
        "spark.task.resource.gpu.amount": amount,
        "spark.executor.cores": 1,
        "spark.executor.memory": "512m",
        "spark.cores.max": 2,
        "spark.ui.enabled": "false",
    }
    SparkSession.builder.master(f"local-cluster{master}").config(map=settings).getOrCreate()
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

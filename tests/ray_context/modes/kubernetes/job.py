"""A program for spark-submit. It writes down where Ray's work was done."""

import json
import os
import shutil
import socket
import sys
from pathlib import Path

import numpy as np
import ray

from orca import OrcaContext, init_orca_context


def describe_worker():
    before = shutil.disk_usage("/dev/shm").used
    held = ray.put(np.ones(100 << 20, np.uint8))  # more than a pod's own /dev/shm holds
    shared = shutil.disk_usage("/dev/shm").used - before
    del held
    return {"host": socket.gethostname(), "shared": shared, "mark": os.environ.get("MARK")}


if __name__ == "__main__":
    init_orca_context(cluster_mode="k8s-cluster", cores=1, memory="512m")
    OrcaContext.get_ray_context()
    Path(sys.argv[1]).write_text(
        json.dumps(ray.get(ray.remote(describe_worker).remote(), timeout=60))
    )

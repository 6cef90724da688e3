"""Checks, before training, a folder that is to receive checkpoints or logs."""

import os
import tempfile

from learn.errors import ArgumentError
from orca.common import running_spark_context
from orca.data import storage

# The file in such a folder that holds the model of the fit that finished last.
LAST_CHECKPOINT = "last.ckpt"


def check_folder(folder: storage.Location) -> None:
    """Raises if the folder cannot be written, or would be lost with the driver's container."""
    storage.check_writable(folder)
    if folder.is_local and _driver_is_on_the_cluster() and not _is_mounted(folder.path):
        raise ArgumentError(
            f"In cluster mode {folder} is on the disk of the driver's container, and would be lost "
            "with it. Give an hdfs:// or s3:// address, or a path on a mounted volume."
        )


def _driver_is_on_the_cluster() -> bool:
    if (sc := running_spark_context()) is None:
        return False
    conf = sc.getConf()
    # Kubernetes starts its driver's pod in client mode.
    in_pod = conf.get("spark.kubernetes.submitInDriver") == "true"
    return in_pod or conf.get("spark.submit.deployMode") == "cluster"


def _is_mounted(path: str) -> bool:
    """Returns whether the path is on another device than the container's own folders."""
    own_folders = ("/", os.curdir, tempfile.gettempdir())
    return os.stat(path).st_dev not in {os.stat(folder).st_dev for folder in own_folders}

"""The check, before training, of a folder that is to get what training makes."""

import os
import tempfile

from learn.errors import ArgumentError
from orca.data import storage
from ray_context.spark import session


def check_folder(folder: storage.Location) -> None:
    storage.check_writable(folder)
    if folder.is_local and _driver_is_on_the_cluster() and not _is_mounted(folder.path):
        raise ArgumentError(
            f"In cluster mode {folder} is on the disk of the driver's container, and would be lost "
            "with it. Give an hdfs:// or s3:// address, or a path on a mounted volume."
        )


def _driver_is_on_the_cluster() -> bool:
    if (sc := session.live_context()) is None:
        return False
    conf = sc.getConf()
    # Kubernetes starts its driver's pod in client mode.
    in_pod = conf.get("spark.kubernetes.submitInDriver") == "true"
    return in_pod or conf.get("spark.submit.deployMode") == "cluster"


def _is_mounted(path: str) -> bool:
    own = ("/", os.curdir, tempfile.gettempdir())
    return os.stat(path).st_dev not in {os.stat(place).st_dev for place in own}

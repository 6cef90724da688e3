"""A module for each way of starting Spark on a cluster. Each has `started(settings)`."""

from __future__ import annotations

import importlib
from contextlib import AbstractContextManager

from pyspark.sql import SparkSession

from ray_context.modes import submitted
from ray_context.settings import Settings

_MODULES = {
    "standalone": "standalone",
    "yarn-client": "yarn.session",
    "yarn-cluster": "yarn.session",
    "k8s-client": "kubernetes.session",
    "k8s-cluster": "kubernetes.session",
}


def started(settings: Settings) -> AbstractContextManager[SparkSession]:
    """Under spark-submit, the command has already chosen the cluster, whatever the mode says."""
    if settings.mode not in _MODULES or submitted.is_submitted():
        return submitted.started(settings)
    return importlib.import_module(f"{__name__}.{_MODULES[settings.mode]}").started(settings)

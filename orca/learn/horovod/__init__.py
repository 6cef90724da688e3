"""Runs your own Horovod code on Ray. The estimators need only `backend="horovod"`."""

# ruff: noqa: E402
from ray_context.environment import extras

extras.require("orca.learn.horovod", "pyspark", "ray")

from ray_context.horovod.runner import HorovodRayRunner

__all__ = ["HorovodRayRunner"]

"""Runs your own Horovod code on Ray. The estimators need only `backend="horovod"`."""

from ray_context.horovod.runner import HorovodRayRunner

__all__ = ["HorovodRayRunner"]

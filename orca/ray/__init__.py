"""The context that manages Ray, under the names that Analytics Zoo and BigDL gave it."""

# ruff: noqa: E402
from ray_context.environment import extras

extras.require("orca.ray", "pyspark", "ray")

from orca._ported.paths import old_names
from ray_context.context import RayContext

OrcaRayContext = RayContext

__all__ = ["OrcaRayContext", "RayContext"]
__getattr__ = old_names(__name__)

"""Trains Keras 3 and tf_keras models."""

# ruff: noqa: E402
from ray_context.environment import extras

extras.require("orca.learn.tf2", "tensorflow", "ray", extra="tensorflow")

from orca._ported.paths import old_names
from orca.learn.tf2.estimator import Estimator

__all__ = ["Estimator"]
__getattr__ = old_names(__name__)

"""Trains PyTorch models."""

# ruff: noqa: E402
from ray_context.environment import extras

extras.require("orca.learn.pytorch", "torch", "torchmetrics", "ray", extra="torch")

from learn.pytorch.adapters.operator import TrainingOperator
from orca._ported.paths import old_names
from orca.learn.pytorch.estimator import Estimator

__all__ = ["Estimator", "TrainingOperator"]
__getattr__ = old_names(__name__)

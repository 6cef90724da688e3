"""Stages for Spark ML pipelines, which train a torch or Keras model and predict with it."""

import importlib
from typing import TYPE_CHECKING, Any

from ray_context.environment import extras

if TYPE_CHECKING:
    from orca.ml.pytorch import TorchEstimator, TorchModel
    from orca.ml.tf2 import KerasEstimator, KerasModel

__all__ = ["KerasEstimator", "KerasModel", "TorchEstimator", "TorchModel"]

extras.require("orca.ml", "pyspark")


def __getattr__(name: str) -> Any:
    """Imports a stage on first use, so that only its own framework has to be installed."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "pytorch" if name.startswith("Torch") else "tf2"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)

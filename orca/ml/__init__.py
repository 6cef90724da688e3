"""Stages for Spark ML pipelines. See docs/spark-ml.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orca.ml.pytorch import TorchEstimator, TorchModel
    from orca.ml.tf2 import KerasEstimator, KerasModel

__all__ = ["KerasEstimator", "KerasModel", "TorchEstimator", "TorchModel"]


def __getattr__(name: str) -> Any:
    """Imports a stage on first use, so that only its own framework has to be installed."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "pytorch" if name.startswith("Torch") else "tf2"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)

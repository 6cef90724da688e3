"""Trains PyTorch models."""

from importlib.util import find_spec

if not (find_spec("torch") and find_spec("torchmetrics")):
    raise ModuleNotFoundError(
        "orca.learn.pytorch needs torch and torchmetrics. Install orca-estimator[torch]."
    )

from learn.pytorch.adapters.operator import TrainingOperator
from orca._ported.paths import old_names
from orca.learn.pytorch.estimator import Estimator

__all__ = ["Estimator", "TrainingOperator"]
__getattr__ = old_names(__name__)

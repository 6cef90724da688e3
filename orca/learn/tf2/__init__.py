"""Trains Keras 3 and tf_keras models."""

from importlib.util import find_spec

if not find_spec("tensorflow"):
    raise ModuleNotFoundError(
        "orca.learn.tf2 needs tensorflow. Install orca-estimator[tensorflow]."
    )

from orca._ported.paths import old_names
from orca.learn.tf2.estimator import Estimator

__all__ = ["Estimator"]
__getattr__ = old_names(__name__)

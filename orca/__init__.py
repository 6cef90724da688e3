"""Train PyTorch and Keras models on Spark DataFrames, on Ray."""

import importlib
from typing import TYPE_CHECKING, Any

from orca import _shadowing  # noqa: F401  (first, because it explains why the others would fail)
from orca import errors as errors  # It gives the errors their public names.
from orca._ported.paths import old_names
from orca.common import OrcaContext, init_orca_context, stop_orca_context

if TYPE_CHECKING:
    from orca._predict.export.predictor import Predictor, load_predictor

__all__ = ["OrcaContext", "Predictor", "init_orca_context", "load_predictor", "stop_orca_context"]

_old_name = old_names(__name__)


def __getattr__(name: str) -> Any:
    if name in ("Predictor", "load_predictor"):  # They need pandas, which is slow to import.
        return getattr(importlib.import_module("orca._predict.export.predictor"), name)
    return _old_name(name)

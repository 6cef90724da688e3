"""Train PyTorch and Keras models on Spark DataFrames, on Ray."""

from orca import _shadowing  # noqa: F401  (first, because it explains why the others would fail)
from orca._ported.paths import old_names
from orca.common import OrcaContext, init_orca_context, stop_orca_context

__all__ = ["OrcaContext", "init_orca_context", "stop_orca_context"]
__getattr__ = old_names(__name__)

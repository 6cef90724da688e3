"""The errors that orca raises. All of them are subclasses of `RuntimeError`."""

from learn.errors import ArgumentError, CheckpointError, DataError, InputError, NonFiniteError
from ray_context.environment.extras import MissingPackageError
from ray_context.errors import ContextError, ResourceError, WorkerError, WorkerLostError

__all__ = [
    "ArgumentError",
    "CheckpointError",
    "ContextError",
    "DataError",
    "InputError",
    "MissingPackageError",
    "NonFiniteError",
    "ResourceError",
    "WorkerError",
    "WorkerLostError",
]

# A traceback then shows each error under the name by which users import it.
for _name in __all__:
    globals()[_name].__module__ = __name__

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

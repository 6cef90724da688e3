"""The errors that orca raises. All are RuntimeErrors."""

from learn.errors import ArgumentError, CheckpointError, DataError, InputError, NonFiniteError
from ray_context.errors import ContextError, ResourceError, WorkerError, WorkerLostError

__all__ = [
    "ArgumentError",
    "CheckpointError",
    "ContextError",
    "DataError",
    "InputError",
    "NonFiniteError",
    "ResourceError",
    "WorkerError",
    "WorkerLostError",
]

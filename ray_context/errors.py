"""The errors of the cluster. All are RuntimeErrors, which is what BigDL Orca programs catch."""


class ContextError(RuntimeError):
    """Spark or Ray is missing, misconfigured or in the wrong state."""


class RayLostError(ContextError):
    """The raylet or the GCS that the context started has died, so Ray has to start again."""


class ResourceError(ContextError):
    """The cluster cannot provide the cores, GPUs or memory that were asked for."""


class StoreFullError(ResourceError):
    """Neither the object store nor the disk that it spills to has room."""


class NodeLostError(ContextError):
    """A node or an executor was lost while it started, or while it held or received rows."""

    caused_by_peer = True  # if a worker was lost with the node, that loss is reported instead


class WorkerError(RuntimeError):
    """A worker raised an exception. The message has that exception, and the frames of your code.

    The attribute `__cause__` is the original exception, if it could be pickled.

    Attributes:
        rank: The rank of the worker, or None if the error is not that of one worker.
        full_traceback: The worker's whole traceback as text, with the frames of orca and of other
            libraries. With `ORCA_FULL_TRACEBACK=1` in the driver's environment, the message has it.
    """

    full_traceback: str

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class WorkerLostError(WorkerError):
    """A worker's process died or stopped answering."""


class WorkerTimeoutError(WorkerLostError):
    """The workers were alive, but made no progress within the timeout."""

"""What the cluster raises. All are RuntimeErrors, the type that Orca programs catch."""


class ContextError(RuntimeError):
    """Spark or Ray is missing, misconfigured or in the wrong state."""


class RayLostError(ContextError):
    """The raylet or the GCS that the context started has died, so Ray has to start again."""


class ResourceError(ContextError):
    """The cluster cannot give the cores that were asked for."""


class StoreFullError(ResourceError):
    """Neither the object store nor the disk that it spills to has room."""


class NodeLostError(ContextError):
    """A node or an executor went while it started, or with rows that it held or was taking."""

    caused_by_peer = True  # so that a worker lost with them is what is reported


class WorkerError(RuntimeError):
    """A worker raised. `rank` says which, and `__cause__` is its exception where that pickles."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class WorkerLostError(WorkerError):
    """A worker's process died or stopped answering."""


class WorkerTimeoutError(WorkerLostError):
    """Workers that were alive made no progress in the time allowed."""

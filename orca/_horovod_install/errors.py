"""The error that `orca install-horovod` raises."""


class InstallError(RuntimeError):
    """Horovod cannot be built, installed or used. The message names the cause and the remedy."""

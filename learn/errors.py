"""The errors that code in a worker raises.

All are RuntimeErrors, because that is the type that programs written for BigDL Orca catch.
"""


class InputError(RuntimeError):
    """Something that the caller gave cannot be used. The message names it and the remedy."""


class ArgumentError(InputError):
    """An argument is wrong."""


class DataError(InputError):
    """A column or its values cannot be used."""


class CheckpointError(InputError):
    """A saved model cannot be written, read or applied."""


class DamagedFileError(CheckpointError):
    """A stored file no longer has the bytes that were written, so reading it again cannot help."""


class NonFiniteError(InputError):
    """Training has made a weight NaN or infinite."""


class PeerError(RuntimeError):
    """A collective failed because of another worker."""

    # The worker group reads this, and reports the peer's own error rather than this one.
    caused_by_peer = True


class OutOfStepError(PeerError):
    """Another worker has called a different collective than this worker has."""

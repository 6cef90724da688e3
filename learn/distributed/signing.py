"""Signs messages with a group's secret, so that a worker can tell its peers from strangers."""

import hmac

SIGNATURE_BYTES = 32


def sign(secret: bytes, message: bytes) -> bytes:
    """Returns the message's HMAC-SHA256."""
    return hmac.digest(secret, message, "sha256")


def is_signed(secret: bytes, message: bytes, signature: bytes) -> bool:
    """Returns whether the signature is the message's. The comparison takes constant time."""
    return hmac.compare_digest(signature, sign(secret, message))

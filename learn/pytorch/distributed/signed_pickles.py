"""Makes torch.distributed's object collectives check an HMAC before they unpickle.

Gloo and NCCL do not authenticate their connections, and the user's code, or a trainer such as
Lightning, may call `all_gather_object` or `broadcast_object_list` on the group that we make.
"""

import pickle
from functools import partial
from typing import Any, BinaryIO

from torch.distributed import distributed_c10d

from learn.distributed.signing import SIGNATURE_BYTES, is_signed, sign


def sign_object_collectives(secret: bytes) -> None:
    """Signs all objects with this secret until the next call. All ranks must pass the same one."""
    # torch has no public setting for this. All its object collectives use these two names.
    signed = partial(_SignedPickle, secret)
    vars(distributed_c10d).update(_pickler=signed, _unpickler=signed)


class _SignedPickle:
    """Stands in for both `pickle.Pickler` and `pickle.Unpickler`."""

    def __init__(self, secret: bytes, file: BinaryIO) -> None:
        self._secret, self._file = secret, file

    def dump(self, value: Any) -> None:
        content = pickle.dumps(value)
        self._file.writelines([sign(self._secret, content), content])

    def load(self) -> Any:
        signature, content = self._file.read(SIGNATURE_BYTES), self._file.read()
        if not is_signed(self._secret, content, signature):
            raise pickle.UnpicklingError(
                "torch.distributed received an object that no worker of this group has signed, "
                "and did not unpickle it. Check that all workers call the same collectives in the "
                "same order, and that nobody else can reach the cluster's network."
            )
        return pickle.loads(content)

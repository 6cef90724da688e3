"""Computes checksums of a user's batches, so that workers can tell whether theirs are equal.

A batch may be any nest of tensors, arrays, plain values and simple objects. Equal content gives an
equal checksum in every process.
"""

import numbers
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

# Turns one of a framework's tensors into NumPy arrays, and returns anything else as it is.
ToNumpy = Callable[[Any], Any]

_MAX_OBJECT_DEPTH = 3


def batch_digest(batch: Any, to_numpy: ToNumpy) -> int:
    """Returns a checksum of the whole batch."""
    digest = 0
    for leaf in _leaves(batch, to_numpy):
        digest = _checksum(leaf, digest)
    return digest


def rows_digest(batch: Any, rows: int, to_numpy: ToNumpy) -> int:
    """Returns the sum of the rows' checksums, so that a total does not depend on their order."""
    digests = [0] * rows
    for leaf in _leaves(batch, to_numpy):
        if np.ndim(leaf) and len(leaf) == rows:
            digests = list(map(_checksum, leaf, digests))
        else:
            shared = _checksum(leaf, 0).to_bytes(4)
            digests = [zlib.crc32(shared, digest) for digest in digests]
    # A CRC is linear, so different rows could have the same sum if they were not mixed first.
    return sum(hash((digest, digest)) for digest in digests)


def _checksum(leaf: Any, start: int) -> int:
    if not isinstance(leaf, np.ndarray | np.generic):
        return zlib.crc32(repr(leaf).encode(), start)
    content = repr(leaf.tolist()).encode() if leaf.dtype == object else leaf.tobytes()
    return zlib.crc32(content, start)


def _leaves(nest: Any, to_numpy: ToNumpy, depth: int = 0) -> Iterator[Any]:
    """Yields the arrays and plain values in a nest. `depth` counts the objects around it."""
    nest = to_numpy(nest)
    members: Any = ()
    if _is_plain(nest) or (isinstance(nest, np.ndarray) and nest.dtype != object):
        yield nest
    elif isinstance(nest, np.ndarray | list | tuple):
        members = nest.ravel() if isinstance(nest, np.ndarray) else nest
        if all(map(_is_plain, members)):  # This is one column, such as a list of texts.
            yield np.asarray(nest, object)
            return
    elif isinstance(nest, Mapping):
        members = [nest[key] for key in sorted(nest, key=str)]
    elif isinstance(nest, set | frozenset):  # Its order differs between processes.
        members = sorted(nest, key=str)
    elif hasattr(nest, "__array__"):
        members = [np.asarray(nest)]
    elif depth < _MAX_OBJECT_DEPTH:
        yield from _leaves(getattr(nest, "__dict__", None), to_numpy, depth + 1)
    for member in members:
        yield from _leaves(member, to_numpy, depth)


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, str | bytes | numbers.Number)

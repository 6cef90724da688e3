"""Checksums of a user's batches, which are equal in every process for equal content."""

import numbers
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

# Turns one of a framework's tensors into NumPy arrays, and returns anything else as it is.
ToNumpy = Callable[[Any], Any]

_MOST_NESTED_OBJECTS = 3


def batch_digest(batch: Any, to_numpy: ToNumpy) -> int:
    digest = 0
    for leaf in _leaves(batch, to_numpy):
        digest = _checksum(leaf, digest)
    return digest


def rows_digest(batch: Any, rows: int, to_numpy: ToNumpy) -> int:
    """Returns a sum over the rows, so that a total over batches does not depend on their order."""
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


def _leaves(nest: Any, to_numpy: ToNumpy, objects: int = 0) -> Iterator[Any]:
    """Yields arrays and plain values. `objects` counts the custom objects that hold this one."""
    nest = to_numpy(nest)
    members: Any = ()
    if _is_plain(nest) or (isinstance(nest, np.ndarray) and nest.dtype != object):
        yield nest
    elif isinstance(nest, np.ndarray | list | tuple):
        members = nest.ravel() if isinstance(nest, np.ndarray) else nest
        if all(map(_is_plain, members)):  # It is a column, such as of texts.
            yield np.asarray(nest, object)
            return
    elif isinstance(nest, Mapping):
        members = [nest[key] for key in sorted(nest, key=str)]
    elif isinstance(nest, set | frozenset):  # Its order differs between processes.
        members = sorted(nest, key=str)
    elif hasattr(nest, "__array__"):
        members = [np.asarray(nest)]
    elif objects < _MOST_NESTED_OBJECTS:
        yield from _leaves(getattr(nest, "__dict__", None), to_numpy, objects + 1)
    for member in members:
        yield from _leaves(member, to_numpy, objects)


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, str | bytes | numbers.Number)

"""Computes the statistics and hashes of a table that the driver needs.

They are computed for each block where it is stored, and then merged, so the driver reads no rows.
Checkpoints store `fingerprint`, so the way in which it is computed must not change.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from learn.data import arrow_types as types
from learn.data.row_hash import unordered_hash

_MODULUS = 2**64
_BASE = 0x9E3779B97F4A7C15
_WORDS_AT_ONCE = 1 << 16
_POWERS = np.cumprod(np.full(_WORDS_AT_ONCE, _BASE, np.uint64))


@dataclass(frozen=True)
class _Digest:
    """A polynomial hash of a sequence of words. `a + b` is the hash of their concatenation."""

    value: int = 0
    words: int = 0
    nbytes: int = 0

    @staticmethod
    def of(values: np.ndarray) -> _Digest:
        # Words have at most 32 bits, since a product would keep too little of a double's exponent.
        words = np.ascontiguousarray(values).view(f"u{min(values.itemsize, 4)}")
        digest = _Digest()
        for start in range(0, len(words), _WORDS_AT_ONCE):
            run = words[start : start + _WORDS_AT_ONCE]
            digest += _Digest(int(np.dot(run, _POWERS[: len(run)])), len(run), run.nbytes)
        return digest

    def __add__(self, later: _Digest) -> _Digest:
        value = (self.value + later.value * pow(_BASE, self.words, _MODULUS)) % _MODULUS
        return _Digest(value, self.words + later.words, self.nbytes + later.nbytes)


@dataclass(frozen=True)
class ColumnStats:
    """The statistics that decide whether a column can become a tensor, and its hashes."""

    nulls: int = 0
    nans: int = 0  # Infinite values count too.
    # For each axis after the batch axis, the shortest and the longest length seen.
    lengths: dict[str, tuple[int, int]] = field(default_factory=dict)
    # A hash for each flat array inside the column, such as its values or its lists' sizes.
    digests: dict[str, _Digest] = field(default_factory=dict)

    def __add__(self, later: ColumnStats) -> ColumnStats:
        lengths, digests = dict(self.lengths), dict(self.digests)
        for axis, (low, high) in later.lengths.items():
            known = lengths.get(axis, (low, high))
            lengths[axis] = (min(low, known[0]), max(high, known[1]))
        for stream, digest in later.digests.items():
            digests[stream] = digests.get(stream, _Digest()) + digest
        return ColumnStats(self.nulls + later.nulls, self.nans + later.nans, lengths, digests)


@dataclass(frozen=True)
class TableStats:
    """The statistics of consecutive rows. `earlier + later` is the same wherever they were cut."""

    rows: int = 0
    columns: dict[str, ColumnStats] = field(default_factory=dict)
    unordered_hash: int = 0  # differs when a row differs, but not when only their order does

    @staticmethod
    def of(table: pa.Table, *, digest: bool = True) -> TableStats:
        """Computes a table's statistics. `digest=False` leaves out the hashes and the sizes."""
        columns = {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            parts = _partial_stats(types.contiguous(column), "", digest)
            columns[name] = sum(parts, ColumnStats())
        return TableStats(table.num_rows, columns, unordered_hash(table) if digest else 0)

    def __add__(self, later: TableStats) -> TableStats:
        columns = dict(self.columns)
        for name, column in later.columns.items():
            columns[name] = columns.get(name, ColumnStats()) + column
        total = (self.unordered_hash + later.unordered_hash) % _MODULUS
        return TableStats(self.rows + later.rows, columns, total)

    def row_bytes(self, names: list[str]) -> int:
        """Returns the mean size of a row of these columns."""
        total = sum(d.nbytes for name in names for d in self.columns[name].digests.values())
        return max(1, total // max(1, self.rows))

    @property
    def fingerprint(self) -> str:
        """A hash that differs when a value or the order of the rows differs."""
        total = self.rows
        for column in self.columns.values():
            for _, digest in sorted(column.digests.items()):
                total = (total * _BASE + digest.value + digest.words) % _MODULUS
        return f"{total:016x}"


def _partial_stats(array: pa.Array, path: str, digest: bool) -> Iterator[ColumnStats]:
    """Yields statistics that add up to the array's. `path` is its place inside the column."""

    def digest_of(stream: str, values: np.ndarray) -> ColumnStats:
        return ColumnStats(digests={path + stream: _Digest.of(values)} if digest else {})

    def lengths(sizes: np.ndarray) -> ColumnStats:
        return ColumnStats(lengths={path: (int(sizes.min()), int(sizes.max()))})

    if array.null_count:
        yield ColumnStats(nulls=array.null_count)
        if pa.types.is_null(array.type):
            return
    if digest and not path:
        # This hashes the positions of the nulls. It adds no bytes to the size of a row.
        nulls = _Digest(words=len(array))
        if array.null_count:
            nulls = _Digest(_Digest.of(types.to_numpy(array.is_null())).value, len(array))
        yield ColumnStats(digests={"nulls": nulls})
    if array.null_count:
        array = array.drop_null()
    if not len(array):
        return

    kind = array.type
    if types.is_vector(kind):
        yield lengths(types.vector_sizes(array))
        for part in ("indices", "values"):
            for found in _partial_stats(array.field(part).drop_null(), f"{path}.{part}", digest):
                yield ColumnStats(nans=found.nans, digests=found.digests)
    elif pa.types.is_map(kind):
        sizes, keys, items = types.map_parts(array)
        yield lengths(sizes)
        yield from _partial_stats(keys, f"{path}.keys", digest)
        for key in pc.unique(keys):
            yield from _partial_stats(items.filter(pc.equal(keys, key)), f"{path}[{key}]", digest)
    elif types.is_list(kind):
        sizes = types.to_numpy(pc.list_value_length(array)).astype(np.int32, copy=False)
        yield lengths(sizes)
        yield digest_of(".sizes", sizes)
        yield from _partial_stats(array.flatten(), f"{path}[]", digest)
    elif pa.types.is_struct(kind):
        for member, values in zip(kind, array.flatten(), strict=True):
            yield from _partial_stats(types.contiguous(values), f"{path}.{member.name}", digest)
    elif types.is_text(kind):
        if digest:
            binary = array.cast(pa.large_binary())
            _, ends, content = binary.buffers()
            offsets = np.frombuffer(ends, np.int64, len(binary) + 1, binary.offset * 8)
            yield digest_of(".sizes", np.diff(offsets).astype(np.int32))
            yield digest_of("", np.frombuffer(content or b"", np.uint8)[offsets[0] : offsets[-1]])
    else:
        values = types.to_numpy(array)
        if values.dtype.kind == "f":
            yield ColumnStats(nans=int(np.count_nonzero(~np.isfinite(values))))
        if values.dtype != object:
            yield digest_of("", values)

"""What is in a table, found block by block and merged, so that the driver never reads a row."""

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
_STRIDE = 1 << 16
_POWERS = np.cumprod(np.full(_STRIDE, _BASE, np.uint64))


@dataclass(frozen=True)
class _Digest:
    """A polynomial hash of a run of words. Two runs' digests add up to the whole run's."""

    value: int = 0
    words: int = 0
    nbytes: int = 0

    @staticmethod
    def of(values: np.ndarray) -> _Digest:
        # Words of 32 bits at most: the product keeps too few bits of a double's exponent.
        words = np.ascontiguousarray(values).view(f"u{min(values.itemsize, 4)}")
        digest = _Digest()
        for start in range(0, len(words), _STRIDE):
            run = words[start : start + _STRIDE]
            digest += _Digest(int(np.dot(run, _POWERS[: len(run)])), len(run), run.nbytes)
        return digest

    def __add__(self, later: _Digest) -> _Digest:
        value = (self.value + later.value * pow(_BASE, self.words, _MODULUS)) % _MODULUS
        return _Digest(value, self.words + later.words, self.nbytes + later.nbytes)


@dataclass(frozen=True)
class ColumnStats:
    """The facts that decide whether a column can become a tensor."""

    nulls: int = 0
    nans: int = 0  # with the infinite values
    # For each axis after the batch axis, the shortest and the longest length seen.
    lengths: dict[str, tuple[int, int]] = field(default_factory=dict)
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
    """Facts about consecutive rows. `earlier + later` does not depend on where they were cut."""

    rows: int = 0
    columns: dict[str, ColumnStats] = field(default_factory=dict)
    unordered_hash: int = 0  # differs when a row differs, but not when only their order does

    @staticmethod
    def of(table: pa.Table, *, digest: bool = True) -> TableStats:
        columns = {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            parts = _survey(types.contiguous(column), "", digest)
            columns[name] = sum(parts, ColumnStats())
        return TableStats(table.num_rows, columns, unordered_hash(table) if digest else 0)

    def __add__(self, later: TableStats) -> TableStats:
        columns = dict(self.columns)
        for name, column in later.columns.items():
            columns[name] = columns.get(name, ColumnStats()) + column
        total = (self.unordered_hash + later.unordered_hash) % _MODULUS
        return TableStats(self.rows + later.rows, columns, total)

    def row_bytes(self, names: list[str]) -> int:
        """The mean width of a row of these columns."""
        total = sum(d.nbytes for name in names for d in self.columns[name].digests.values())
        return max(1, total // max(1, self.rows))

    @property
    def fingerprint(self) -> str:
        """Differs when a value or the order of the rows differs."""
        total = self.rows
        for column in self.columns.values():
            for _, digest in sorted(column.digests.items()):
                total = (total * _BASE + digest.value + digest.words) % _MODULUS
        return f"{total:016x}"


def _survey(array: pa.Array, path: str, digest: bool) -> Iterator[ColumnStats]:
    def hashed(stream: str, values: np.ndarray) -> ColumnStats:
        return ColumnStats(digests={path + stream: _Digest.of(values)} if digest else {})

    def lengths(sizes: np.ndarray) -> ColumnStats:
        return ColumnStats(lengths={path: (int(sizes.min()), int(sizes.max()))})

    if array.null_count:
        yield ColumnStats(nulls=array.null_count)
        if pa.types.is_null(array.type):
            return
    if digest and not path:
        # Where the nulls are. It is no part of a row's width.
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
            for found in _survey(array.field(part).drop_null(), f"{path}.{part}", digest):
                yield ColumnStats(nans=found.nans, digests=found.digests)
    elif pa.types.is_map(kind):
        sizes, keys, items = types.map_parts(array)
        yield lengths(sizes)
        yield from _survey(keys, f"{path}.keys", digest)
        for key in pc.unique(keys):
            yield from _survey(items.filter(pc.equal(keys, key)), f"{path}[{key}]", digest)
    elif types.is_list(kind):
        sizes = types.to_numpy(pc.list_value_length(array)).astype(np.int32, copy=False)
        yield lengths(sizes)
        yield hashed(".sizes", sizes)
        yield from _survey(array.flatten(), f"{path}[]", digest)
    elif pa.types.is_struct(kind):
        for member, values in zip(kind, array.flatten(), strict=True):
            yield from _survey(types.contiguous(values), f"{path}.{member.name}", digest)
    elif types.is_text(kind):
        if digest:
            binary = array.cast(pa.large_binary())
            _, ends, content = binary.buffers()
            offsets = np.frombuffer(ends, np.int64, len(binary) + 1, binary.offset * 8)
            yield hashed(".sizes", np.diff(offsets).astype(np.int32))
            yield hashed("", np.frombuffer(content or b"", np.uint8)[offsets[0] : offsets[-1]])
    else:
        values = types.to_numpy(array)
        if values.dtype.kind == "f":
            yield ColumnStats(nans=int(np.count_nonzero(~np.isfinite(values))))
        if values.dtype != object:
            yield hashed("", values)

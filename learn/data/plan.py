"""Which rows make up each batch. Pure NumPy on row numbers.

Rows are numbered in the data's order and dealt, a round of `batch_size` at a time, one to each of
`batch_size` lanes. A batch takes one row from each lane, and lane j belongs to worker j mod W. So
the batches depend on neither the worker count nor the partitions, and a row never changes worker.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

# Stored in checkpoints. Any change to the order that a seed gives needs a new number.
ORDER_VERSION = 1

CHUNK_BYTES = 16 << 20
WINDOW_BYTES = 512 << 20
# Lanes are shuffled a few at a time, so that the work stays in the CPU's cache.
_CACHED_ROWS = 1 << 15


@dataclass(frozen=True)
class Window:
    """One worker's part of the rows that are shuffled together."""

    rows: np.ndarray  # (n,) row numbers, ascending: what the worker must hold
    batches: list[np.ndarray]  # for each step, positions in `rows`; empty for an empty share


@dataclass(frozen=True, kw_only=True)
class BatchPlan:
    rows: int
    batch_size: int
    shuffle: bool = False
    drop_last: bool = False
    seed: int = 0
    epoch: int = 0
    first_step: int = 0
    rank: int = 0
    workers: int = 1
    row_bytes: int = 1

    @property
    def steps(self) -> int:
        """Steps in a whole epoch, the same on every worker."""
        return self.rows // self.batch_size if self.drop_last else self._rounds

    @property
    def is_one_window(self) -> bool:
        """If so, the worker holds the same rows in every epoch."""
        return self._chunks <= self._window_chunks

    def windows(self) -> Iterator[Window]:
        step = 0
        for first in range(0, self._chunks, self._window_chunks):
            rounds = self._rounds_of(first, min(first + self._window_chunks, self._chunks))
            wanted = slice(max(0, self.first_step - step), self.steps - step)
            step += len(rounds)
            if wanted.start < min(wanted.stop, len(rounds)):
                window = self._window(rounds)
                yield Window(window.rows, window.batches[wanted])

    def own_rows(self, start: int, stop: int) -> np.ndarray:
        """This worker's row numbers in that range, ascending. They are the same in every epoch."""
        dealt = self._dealt(np.arange(start // self.batch_size, -(-stop // self.batch_size)))
        return np.sort(dealt[(start <= dealt) & (dealt < stop)])

    @property
    def _rounds(self) -> int:
        return -(-self.rows // self.batch_size)

    @property
    def _chunk_rounds(self) -> int:
        return max(1, CHUNK_BYTES // (self.batch_size * self.row_bytes))

    @property
    def _chunks(self) -> int:
        return -(-self._rounds // self._chunk_rounds)

    @property
    def _window_chunks(self) -> int:
        return max(1, WINDOW_BYTES // (self._chunk_rounds * self.batch_size * self.row_bytes))

    def _rounds_of(self, first: int, last: int) -> np.ndarray:
        """The rounds, ascending, of the chunks at these positions in the epoch."""
        chunks = np.arange(first, last)
        if self.shuffle:
            # The last chunk stays last, since only the last batch may be short.
            moved = chunks < self._chunks - 1
            chunks[moved] = _permuted(chunks[moved], self._chunks - 1, self._key(1, self.epoch))
        rounds = np.sort(chunks)[:, None] * self._chunk_rounds + np.arange(self._chunk_rounds)
        return rounds[rounds < self._rounds]

    def _dealt(self, rounds: np.ndarray) -> np.ndarray:
        size = self.batch_size
        lanes = np.arange(self.rank, min(size, self.rows), self.workers)  # (L,)
        widths = np.minimum(size, self.rows - rounds * size)[:, None]  # (R, 1)
        turns = 0
        if self.shuffle:  # by the seed alone, so that nothing moves between epochs
            turns = (_mix(rounds, self._key(0)) % np.uint64(size)).astype(np.int64)[:, None]
        dealt = rounds[:, None] * size + (lanes + turns) % widths  # (R, L) row numbers
        dealt[lanes >= widths] = self.rows  # lanes that a short last round misses; sorts last
        return dealt

    def _window(self, rounds: np.ndarray) -> Window:
        dealt = self._dealt(rounds)
        by_row = np.argsort(dealt, axis=None, kind="stable")  # (R * L,)
        positions = np.empty_like(by_row)
        positions[by_row] = np.arange(len(by_row))
        positions = positions.reshape(dealt.shape)  # (R, L) positions in `rows`
        rows = dealt.ravel()[by_row[: np.count_nonzero(dealt < self.rows)]]

        key, step = self._key(2, self.epoch), max(8, _CACHED_ROWS // len(rounds))
        for first in range(0, dealt.shape[1], step) if self.shuffle else ():
            lanes = np.s_[:, first : first + step]
            numbers = np.ascontiguousarray(dealt[lanes].T)  # (step, R)
            keys = _mix(numbers, key)  # all different
            keys[numbers == self.rows] = np.iinfo(np.uint64).max
            positions[lanes] = np.take_along_axis(positions[lanes].T, np.argsort(keys), 1).T
        batches = list(positions)
        batches[-1] = batches[-1][batches[-1] < len(rows)]
        return Window(rows, batches)

    def _key(self, *purpose: int) -> int:
        return derive_seed(self.seed, *purpose)


def derive_seed(seed: int, *parts: int) -> int:
    """A 64-bit seed of its own for each tuple of parts."""
    for part in parts:
        seed = int(_mix(np.array([part]), int(_mix(np.array([0]), seed)[0]))[0])
    return seed


def _mix(values: np.ndarray, key: int) -> np.ndarray:
    """SplitMix64, one to one. Unlike NumPy's generators it is ours to keep the same for good."""
    x = (values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _permuted(indices: np.ndarray, size: int, key: int) -> np.ndarray:
    """Some entries of a permutation of range(size), without making the rest (a Feistel network)."""
    bits = max(1, (size.bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    result = indices.copy()
    outside = np.ones(len(indices), bool)
    while outside.any():  # it permutes a power of four, so repeat until each is back in range
        left, right = result[outside] >> bits, result[outside] & mask
        for stage in range(6):
            noise = _mix(right, derive_seed(key, stage)) & np.uint64(mask)
            left, right = right, left ^ noise.astype(np.int64)
        result[outside] = (left << bits) | right
        outside = result >= size
    return result

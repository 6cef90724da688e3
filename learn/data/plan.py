"""Decides which rows make up each batch. This is pure NumPy on row numbers, with no I/O.

Rows are numbered in the data's order. Picture them in a table that is `batch_size` wide:

- A *round* is a line of that table: `batch_size` consecutive rows, rotated by the seed.
- A *lane* is a column of it. Lane j belongs to worker `j % workers`, and a batch takes one row from
  each lane.
- A *chunk* is about CHUNK_BYTES of consecutive rounds. Each epoch permutes the chunks.
- A *window* is about WINDOW_BYTES of chunks, which the workers hold in memory together. Each lane
  is shuffled within its window.

So the global batches depend on neither the number of workers nor the partitions, and a row stays
with the same worker in every epoch.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

# Checkpoints store this number. Any change to the order that a seed gives must increase it.
ORDER_VERSION = 1

CHUNK_BYTES = 16 << 20
WINDOW_BYTES = 512 << 20
# Lanes are shuffled a few at a time, so that the work stays in the CPU's cache.
_CACHED_ROWS = 1 << 15
# Each of the three random choices has a stream of its own.
_ROTATION, _CHUNK_ORDER, _LANE_ORDER = 0, 1, 2


@dataclass(frozen=True)
class Window:
    """One worker's part of the rows that are shuffled together."""

    rows: np.ndarray  # (n,) the ascending numbers of the rows that the worker must hold
    batches: list[np.ndarray]  # for each step, positions in `rows`; empty for an empty share


@dataclass(frozen=True, kw_only=True)
class BatchPlan:
    """One worker's batches in one epoch, as a pure function of these fields."""

    rows: int
    batch_size: int  # of the global batch
    shuffle: bool = False
    drop_last: bool = False
    seed: int = 0
    epoch: int = 0
    first_step: int = 0
    rank: int = 0
    workers: int = 1
    row_bytes: int = 1  # the mean size of a row, which decides how many rows fit in a window

    @property
    def steps(self) -> int:
        """The number of steps in a whole epoch, which is the same on every worker."""
        return self.rows // self.batch_size if self.drop_last else self._num_rounds

    @property
    def is_one_window(self) -> bool:
        """Whether all the data fits in one window, whose rows are then the same in every epoch."""
        return self._num_chunks <= self._chunks_per_window

    def windows(self) -> Iterator[Window]:
        """Yields the windows that have steps from `first_step` on, with only those steps."""
        step = 0
        for first in range(0, self._num_chunks, self._chunks_per_window):
            rounds = self._rounds_of(first, min(first + self._chunks_per_window, self._num_chunks))
            wanted = slice(max(0, self.first_step - step), self.steps - step)
            step += len(rounds)
            if wanted.start < min(wanted.stop, len(rounds)):
                window = self._window(rounds)
                yield Window(window.rows, window.batches[wanted])

    def own_rows(self, start: int, stop: int) -> np.ndarray:
        """Returns this worker's ascending row numbers in that range. No epoch changes them."""
        rounds = np.arange(start // self.batch_size, -(-stop // self.batch_size))
        lane_rows = self._lane_rows(rounds)
        return np.sort(lane_rows[(start <= lane_rows) & (lane_rows < stop)])

    @property
    def _num_rounds(self) -> int:
        return -(-self.rows // self.batch_size)

    @property
    def _rounds_per_chunk(self) -> int:
        return max(1, CHUNK_BYTES // (self.batch_size * self.row_bytes))

    @property
    def _num_chunks(self) -> int:
        return -(-self._num_rounds // self._rounds_per_chunk)

    @property
    def _chunks_per_window(self) -> int:
        return max(1, WINDOW_BYTES // (self._rounds_per_chunk * self.batch_size * self.row_bytes))

    def _rounds_of(self, first: int, last: int) -> np.ndarray:
        """Returns the ascending rounds of the chunks at the positions `first:last` of the epoch."""
        chunks = np.arange(first, last)
        if self.shuffle:
            # The last chunk stays last, since only the last batch may be short.
            moved = chunks < self._num_chunks - 1
            key = self._key(_CHUNK_ORDER, self.epoch)
            chunks[moved] = _permute(chunks[moved], self._num_chunks - 1, key)
        first_rounds = np.sort(chunks) * self._rounds_per_chunk
        rounds = first_rounds[:, None] + np.arange(self._rounds_per_chunk)
        return rounds[rounds < self._num_rounds]

    def _lane_rows(self, rounds: np.ndarray) -> np.ndarray:
        """Returns the row numbers in this worker's L lanes of these R rounds."""
        size = self.batch_size
        lanes = np.arange(self.rank, min(size, self.rows), self.workers)  # (L,)
        widths = np.minimum(size, self.rows - rounds * size)[:, None]  # (R, 1)
        rotations = 0
        if self.shuffle:  # The epoch plays no part, so that no row ever changes its worker.
            hashes = _mix(rounds, self._key(_ROTATION))
            rotations = (hashes % np.uint64(size)).astype(np.int64)[:, None]  # (R, 1)
        lane_rows = rounds[:, None] * size + (lanes + rotations) % widths  # (R, L) row numbers
        # The lanes that a short last round leaves empty get a number that sorts last.
        lane_rows[lanes >= widths] = self.rows
        return lane_rows

    def _window(self, rounds: np.ndarray) -> Window:
        """Returns this worker's part of these rounds, with each lane shuffled."""
        lane_rows = self._lane_rows(rounds)
        by_row = np.argsort(lane_rows, axis=None, kind="stable")  # (R * L,)
        positions = np.empty_like(by_row)
        positions[by_row] = np.arange(len(by_row))
        positions = positions.reshape(lane_rows.shape)  # (R, L) positions in `rows`
        rows = lane_rows.ravel()[by_row[: np.count_nonzero(lane_rows < self.rows)]]

        key, lanes_at_once = self._key(_LANE_ORDER, self.epoch), max(8, _CACHED_ROWS // len(rounds))
        for first in range(0, lane_rows.shape[1], lanes_at_once) if self.shuffle else ():
            lanes = np.s_[:, first : first + lanes_at_once]
            numbers = np.ascontiguousarray(lane_rows[lanes].T)  # (lanes_at_once, R)
            keys = _mix(numbers, key)  # These are all different, so the sort has no ties.
            keys[numbers == self.rows] = np.iinfo(np.uint64).max
            positions[lanes] = np.take_along_axis(positions[lanes].T, np.argsort(keys), 1).T
        batches = list(positions)
        batches[-1] = batches[-1][batches[-1] < len(rows)]
        return Window(rows, batches)

    def _key(self, *purpose: int) -> int:
        return derive_seed(self.seed, *purpose)


def derive_seed(seed: int, *parts: int) -> int:
    """Returns an independent 64-bit seed for each tuple of parts, such as an epoch and a rank."""
    for part in parts:
        seed = int(_mix(np.array([part]), int(_mix(np.array([0]), seed)[0]))[0])
    return seed


def _mix(values: np.ndarray, key: int) -> np.ndarray:
    """Hashes each value with SplitMix64, which is one to one.

    NumPy's generators are not used, because their streams may change between its releases.
    """
    x = (values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _permute(indices: np.ndarray, size: int, key: int) -> np.ndarray:
    """Returns some entries of a random permutation of `range(size)`, without making the rest.

    It uses a Feistel network, which permutes a range whose size is a power of four. An entry that
    lands outside `range(size)` is permuted again until it is inside.
    """
    bits = max(1, (size.bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    result = indices.copy()
    outside = np.ones(len(indices), bool)
    while outside.any():
        left, right = result[outside] >> bits, result[outside] & mask
        for stage in range(6):
            noise = _mix(right, derive_seed(key, stage)) & np.uint64(mask)
            left, right = right, left ^ noise.astype(np.int64)
        result[outside] = (left << bits) | right
        outside = result >= size
    return result

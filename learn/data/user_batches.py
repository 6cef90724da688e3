"""Reads the batches of a data creator's own iterable, and splits them if all workers have the same.

The workers compare digests of their first batches. If those differ, the user has split the data,
and each worker takes all that its iterable yields. Otherwise the batches are dealt to the workers
in turn, and all the rest must be equal too.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from learn.data.batch_digests import ToNumpy, batch_digest, rows_digest
from learn.data.batches import Share
from learn.distributed.worker_info import WorkerInfo
from learn.errors import DataError

T = TypeVar("T")

# The check for the same rows in another order hashes each row, so it gives up after this many.
_MOST_SUMMED_ROWS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class BatchFormat(Generic[T]):
    """How a framework's batches are handled."""

    count_rows: Callable[[T], int]
    to_numpy: ToNumpy
    copy: Callable[[T], T] = lambda batch: batch  # An iterable may fill the same tensors again.
    # Given the first batch, it may return a function that cuts each batch into shares. Without
    # one, whole batches are dealt.
    find_cut: Callable[[T], Callable[[T], Share[T]] | None] = lambda batch: None


class IterableSource(Generic[T]):
    """Gives this worker's shares of the user's own batches.

    While `in_lockstep`, every worker gets the same number of shares, and taking one is a
    collective. Otherwise only taking the first is, and all ranks must call `compare` afterwards.
    """

    steps = None
    can_seek = fits_any_size = False

    def __init__(
        self,
        batches: Callable[[int], Iterable[T]],
        batch_format: BatchFormat[T],
        worker_info: WorkerInfo,
        gather: Callable[[Any], list[Any]],
        *,
        is_split: bool = False,
    ) -> None:
        """`batches` returns an epoch's iterable. `is_split` says that the user has split it."""
        self._batches, self._format, self._worker_info = batches, batch_format, worker_info
        self._gather, self._is_alone = gather, worker_info.size == 1
        self.in_lockstep = True
        self._is_same = False if is_split else None  # None until the first batches are compared
        self._cut: Callable[[T], Share[T]] | None = None
        self._digests: list[int | None] = []  # of the batches to compare; None marks their end
        self._compared = 0  # how many batches of this pass have been compared
        self._sums_rows = not is_split  # until one whole pass has shown that the rows differ
        self._rows_digest: int | None = None  # of a whole pass

    @property
    def deals_whole_batches(self) -> bool:
        return bool(self._is_same) and self._cut is None

    def without_collectives(self) -> IterableSource[T]:
        """Returns a source of this worker's batches that runs no collective."""
        source = copy.copy(self)
        source._is_alone, source._digests = True, []
        return source

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[Share[T]]:
        counted = (Share(batch, self._format.count_rows(batch)) for batch in self._batches(epoch))
        shares: Iterator[Share[T]] = (share for share in counted if share.rows)
        self._digests, self._compared = [], 0
        if self._is_alone:
            yield from self._dealt(shares) if self._is_same else shares
            return
        if self._is_same is None:
            first = list(itertools.islice(shares, 1))
            digests = self._gather([self._digest(share) for share in first])
            self._is_same = all(own == digests[0] for own in digests)
            self._cut = self._format.find_cut(first[0].batch) if first else None
            shares = itertools.chain(first, shares)
        if self._is_same:
            shares = self._dealt(shares)
        elif self._sums_rows:
            shares = self._summing_rows(shares)
        if not self.in_lockstep:
            yield from shares
            return
        for share in shares if self._is_same else self._with_fillers(shares):
            if self._is_same:
                self.compare()
            yield share
        self.compare()

    def compare(self) -> None:
        """Raises if the workers' iterables are neither equal nor split. All ranks must call it."""
        if self._is_alone or not (self._is_same or self._sums_rows):
            return
        digests, sums = zip(*self._gather((self._digests, self._rows_digest)), strict=True)
        # A worker that has left the pass early has read fewer.
        for number, of_batch in enumerate(zip(*digests, strict=False), self._compared + 1):
            if len(set(of_batch)) > 1:
                raise DataError(
                    "The data creator's first batch was the same on every worker, so its batches "
                    f"are split between them, but batch {number} of this pass differs or is "
                    "missing on some. Yield the same batches on every worker, with a fixed seed "
                    "for any generator of your own, or yield each worker only its own rows."
                )
        if sums[0] and len(set(sums)) == 1:
            raise DataError(
                "The data creator gives every worker the same rows in another order, so each row "
                "would count once for each worker. Shuffle with a fixed seed or with the global "
                "generators, which are seeded alike, or yield each worker only its own rows."
            )
        self._compared += len(self._digests)
        self._digests, self._rows_digest, self._sums_rows = [], None, False

    def _digest(self, share: Share[T]) -> int:
        return batch_digest(share.batch, self._format.to_numpy)

    def _dealt(self, shares: Iterator[Share[T]]) -> Iterator[Share[T]]:
        """Reads a batch for each worker in each step. A worker that gets none has a filler."""
        rank, size = (0, 1) if self._cut else (self._worker_info.rank, self._worker_info.size)
        while True:
            own, count = None, 0
            for count, share in enumerate(itertools.islice(shares, size), 1):
                self._digests.append(self._digest(share))
                if count == rank + 1:
                    own = Share(self._format.copy(share.batch), share.rows)
            if count < size:
                self._digests.append(None)
            if count:
                yield self._cut(share.batch) if self._cut else own or Share(share.batch, 0)
            if count < size:
                return

    def _summing_rows(self, shares: Iterator[Share[T]]) -> Iterator[Share[T]]:
        total = rows = 0
        for share in shares:
            if (rows := rows + share.rows) <= _MOST_SUMMED_ROWS:
                total += rows_digest(share.batch, share.rows, self._format.to_numpy)
            yield share
        self._rows_digest = total if rows <= _MOST_SUMMED_ROWS else None

    def _with_fillers(self, shares: Iterator[Share[T]]) -> Iterator[Share[T]]:
        """Goes on until every worker's batches have ended."""
        filler: T | None = None
        while True:
            share = next(shares, None)
            votes = self._gather((share is not None, share is None and filler is None))
            if not any(has_batch for has_batch, _ in votes):
                return
            if share is not None:
                filler = share.batch
            if any(needs_filler for _, needs_filler in votes):
                offered = next(batch for batch in self._gather(filler) if batch is not None)
                filler = offered if filler is None else filler
            assert filler is not None
            yield share or Share(filler, 0)

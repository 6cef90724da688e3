"""Reads the batches of an iterable that a data creator returns, and splits them among the workers.

The workers compare checksums of their first batches. If those differ, the user has already split
the data, and each worker takes all that its iterable yields. If they are equal, the batches are
dealt to the workers in turn, and every later batch must be equal on all workers too.
"""

from __future__ import annotations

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
_MAX_HASHED_ROWS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class BatchFormat(Generic[T]):
    """The operations on a framework's batches that an `IterableSource` needs."""

    count_rows: Callable[[T], int]
    to_numpy: ToNumpy
    # Copies a batch that is held while more are read, since an iterable may reuse its tensors.
    copy: Callable[[T], T] = lambda batch: batch
    # Looks at the first batch, and may return a function that cuts this worker's share out of each
    # batch. If it returns None, the workers take whole batches in turn.
    find_cut: Callable[[T], Callable[[T], Share[T]] | None] = lambda batch: None


class IterableSource(Generic[T]):
    """The `BatchSource` of an iterable of the user's own batches.

    While `in_lockstep` is True, every worker gets the same number of shares, and taking one is a
    collective. Otherwise only taking the first share is a collective, and all ranks must call
    `compare` after the pass.

    Args:
        batches: Returns the iterable of an epoch.
        gather: The all-gather of Python objects.
        is_split: Whether the user is known to have split the data among the workers.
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
        self._batches, self._format, self._worker_info = batches, batch_format, worker_info
        self._all_gather = gather
        self.in_lockstep = True
        # Whether all workers' iterables are equal. It is None until their first batches are read.
        self._is_replicated = False if is_split else None
        self._cut: Callable[[T], Share[T]] | None = None
        # For equal iterables: the checksums that are still to be compared, where None marks the
        # iterable's end, and how many batches of this pass were compared before them.
        self._digests: list[int | None] = []
        self._compared_batches = 0
        # For different iterables: a checksum of the set of rows in a pass. It is computed until
        # one whole pass has shown that the workers' rows differ.
        self._hashes_rows = not is_split
        self._rows_digest: int | None = None

    @property
    def deals_whole_batches(self) -> bool:
        """Whether the workers take the iterable's batches in turn, so that a step takes several."""
        return bool(self._is_replicated) and self._cut is None

    def without_collectives(self) -> _LocalSource[T]:
        """Returns a source of this worker's shares that it can read without its peers."""
        return _LocalSource(self._local_shares)

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[Share[T]]:
        self._digests, self._compared_batches = [], 0
        shares = self._nonempty_batches(epoch)
        if self._worker_info.size == 1:
            yield from shares
            return
        if self._is_replicated is None:
            first = list(itertools.islice(shares, 1))
            digests = self._all_gather([self._digest(share) for share in first])
            self._is_replicated = all(own == digests[0] for own in digests)
            self._cut = self._format.find_cut(first[0].batch) if first else None
            shares = itertools.chain(first, shares)
        if self._is_replicated:
            shares = self._deal(shares)
        elif self._hashes_rows:
            shares = self._hash_rows(shares)
        if not self.in_lockstep:
            yield from shares
            return
        for share in shares if self._is_replicated else self._pad_with_fillers(shares):
            if self._is_replicated:
                self.compare()
            yield share
        self.compare()

    def compare(self) -> None:
        """Raises if the workers' iterables are neither equal nor split. All ranks must call it."""
        if self._worker_info.size == 1 or not (self._is_replicated or self._hashes_rows):
            return
        digests, sums = zip(*self._all_gather((self._digests, self._rows_digest)), strict=True)
        # A worker that has left the pass early has fewer digests.
        for number, of_batch in enumerate(zip(*digests, strict=False), self._compared_batches + 1):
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
        self._compared_batches += len(self._digests)
        self._digests, self._rows_digest, self._hashes_rows = [], None, False

    def _nonempty_batches(self, epoch: int) -> Iterator[Share[T]]:
        counted = (Share(batch, self._format.count_rows(batch)) for batch in self._batches(epoch))
        return (share for share in counted if share.rows)

    def _local_shares(self, epoch: int) -> Iterator[Share[T]]:
        shares = self._nonempty_batches(epoch)
        yield from self._deal(shares, record_digests=False) if self._is_replicated else shares

    def _digest(self, share: Share[T]) -> int:
        return batch_digest(share.batch, self._format.to_numpy)

    def _deal(self, shares: Iterator[Share[T]], record_digests: bool = True) -> Iterator[Share[T]]:
        """Yields this worker's shares of batches that are equal on all workers.

        With `_cut`, each step takes one batch and cuts it. Otherwise it takes one batch for each
        worker, and a worker for which none is left gets a filler.
        """
        rank, size = (0, 1) if self._cut else (self._worker_info.rank, self._worker_info.size)
        while True:
            own, count = None, 0
            for count, share in enumerate(itertools.islice(shares, size), 1):
                if record_digests:
                    self._digests.append(self._digest(share))
                if count == rank + 1:
                    own = Share(self._format.copy(share.batch), share.rows)
            if count < size and record_digests:
                self._digests.append(None)
            if count:
                yield self._cut(share.batch) if self._cut else own or Share(share.batch, 0)
            if count < size:
                return

    def _hash_rows(self, shares: Iterator[Share[T]]) -> Iterator[Share[T]]:
        total = rows = 0
        for share in shares:
            if (rows := rows + share.rows) <= _MAX_HASHED_ROWS:
                total += rows_digest(share.batch, share.rows, self._format.to_numpy)
            yield share
        self._rows_digest = total if rows <= _MAX_HASHED_ROWS else None

    def _pad_with_fillers(self, shares: Iterator[Share[T]]) -> Iterator[Share[T]]:
        """Yields the shares, and then fillers until every worker's iterable has ended.

        The filler is this worker's last batch, or a peer's if it has had none.
        """
        filler: T | None = None
        while True:
            share = next(shares, None)
            votes = self._all_gather((share is not None, share is None and filler is None))
            if not any(has_batch for has_batch, _ in votes):
                return
            if share is not None:
                filler = share.batch
            if any(needs_filler for _, needs_filler in votes):
                offered = next(batch for batch in self._all_gather(filler) if batch is not None)
                filler = offered if filler is None else filler
            assert filler is not None
            yield share or Share(filler, 0)


class _LocalSource(Generic[T]):
    """The `BatchSource` that `IterableSource.without_collectives` returns."""

    steps = None
    can_seek = fits_any_size = False

    def __init__(self, shares: Callable[[int], Iterator[Share[T]]]) -> None:
        self._shares = shares

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[Share[T]]:
        return self._shares(epoch)

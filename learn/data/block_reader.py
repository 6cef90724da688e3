"""Gets a worker its rows from blocks, some of which lie on other nodes."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from learn.data.plan import BatchPlan
from learn.distributed.channel import Channel

_ASKED_AHEAD = 8


class RemoteBlocks(Protocol):
    """Cuts a block on the node that holds it, so that only the wanted rows cross the network."""

    def is_remote(self, block: int) -> bool: ...

    def take_rows(self, block: int, names: list[str], rows: np.ndarray) -> Any:
        """A reference to these rows of the block. It does not wait for them."""

    def store_locally(self, table: pa.Table) -> Any:
        """A reference to a copy on this worker's node."""


class BlockReader:
    def __init__(
        self,
        refs: Sequence[Any],
        block_rows: Sequence[int],
        names: list[str],
        channel: Channel,
        remote_blocks: RemoteBlocks | None,
    ) -> None:
        self._refs, self._names, self._channel, self._dealer = refs, names, channel, remote_blocks
        self._starts = np.cumsum([0, *block_rows])
        self._kept: dict[int, Any] = {}

    def read(self, numbers: np.ndarray, again: BatchPlan | None = None) -> pa.Table:
        return pa.concat_tables(self.tables(numbers, again))

    def tables(self, numbers: np.ndarray, again: BatchPlan | None = None) -> Iterator[pa.Table]:
        """The rows with these numbers, which ascend, as a table for each block that holds some.

        With `again`, a plan that has these rows and will come back for more, all its rows of a far
        block are fetched once and kept, so that nothing moves between epochs.
        """
        asked = deque[Iterator[pa.Table]]()
        cuts = np.searchsorted(numbers, self._starts)
        for block in map(int, np.flatnonzero(np.diff(cuts))):
            asked.append(self._ask(block, numbers[cuts[block] : cuts[block + 1]], again))
            if len(asked) > _ASKED_AHEAD:
                yield next(asked.popleft())
        while asked:
            yield next(asked.popleft())

    def _ask(self, block: int, numbers: np.ndarray, again: BatchPlan | None) -> Iterator[pa.Table]:
        """Sends any request now. The one table is fetched when it is taken."""
        remote_blocks, fetch = self._dealer, self._channel.fetch
        start, stop = map(int, self._starts[block : block + 2])
        if remote_blocks is None or not remote_blocks.is_remote(block):
            whole = map(fetch, [self._refs[block]])
            return (table.select(self._names).take(numbers - start) for table in whole)
        if again is None:
            return map(fetch, [remote_blocks.take_rows(block, self._names, numbers - start)])
        own = again.own_rows(start, stop)
        cut = (
            None
            if block in self._kept
            else remote_blocks.take_rows(block, self._names, own - start)
        )

        def from_kept() -> Iterator[pa.Table]:
            if cut is not None:
                self._kept[block] = remote_blocks.store_locally(fetch(cut))
            yield fetch(self._kept[block]).take(np.searchsorted(own, numbers))

        return from_kept()

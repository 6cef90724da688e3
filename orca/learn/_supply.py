"""The rows of one call: converted once, and again if they are lost with a node."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext

from learn.batches import Feed
from orca.data.blocks import Blocks
from orca.data.inputs import Batching, Creator, Rowset
from orca.learn._progress import Display


class Supply:
    def __init__(self, data: Rowset | Creator, batching: Batching, role: str | None) -> None:
        self._data, self._batching, self._role = data, batching, role
        self._feed: Feed | None = None
        self.blocks: Blocks | None = None  # which keeps the rows alive through the call

    def feed(self, display: Display | None = None) -> Feed:
        if self._feed is None or (self.blocks is not None and not self.blocks._is_whole()):
            self._feed = self.blocks = None  # first, to make room
            is_rows = isinstance(self._data, Rowset)
            with display.converting(self._role) if display and is_rows else nullcontext():
                self._feed, self.blocks = self._data.feed(self._batching, self._role)
        return self._feed

    def converts_beside_workers(self) -> bool:
        return self._feed is None and self._data.converts_beside_workers()

    def order(self, also: Iterable[object]) -> str:
        """Equal for two supplies that give the same batches. A data creator is taken on trust."""
        rows = "creator" if self.blocks is None else self.blocks.fingerprint
        size, shuffle, drop_last = vars(self._batching).values()
        shuffle = shuffle if self.blocks is None else shuffle is not False
        return " ".join(map(str, (rows, size, shuffle, drop_last, *also)))

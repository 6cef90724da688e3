"""The rows of one call: converted once, and again if they are lost with a node."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from learn.data.batches import CreatorFeed, Feed
from learn.data.columns import Selection
from orca.data._blocks.blocks import Blocks, is_intact
from orca.data._convert.inputs import BatchOptions, CreatorInput, TableInput
from orca.data._convert.selection import as_argument
from orca.learn._reporting.progress import Display


class ConvertedData:
    def __init__(
        self, data: TableInput | CreatorInput, batching: BatchOptions, role: str | None
    ) -> None:
        self._data, self._batching, self._role = data, batching, role
        self._feed: Feed | None = None
        self.blocks: Blocks | None = None  # which keeps the rows alive through the call

    def feed(self, display: Display | None = None) -> Feed:
        if self._feed is None or (self.blocks is not None and not is_intact(self.blocks)):
            self._feed = self.blocks = None  # first, to make room
            is_rows = isinstance(self._data, TableInput)
            with display.converting(self._role) if display and is_rows else nullcontext():
                self._feed, self.blocks = self._data.feed(self._batching, self._role)
        return self._feed

    def can_convert_while_workers_start(self) -> bool:
        return self._feed is None and self._data.can_convert_while_workers_start()

    @property
    def selection(self) -> Selection | None:
        """The columns, or None for a data creator."""
        return self._data.selection if isinstance(self._data, TableInput) else None

    def description(self) -> dict[str, Any]:
        """Returns what decides the batches, by name, apart from the order of the rows.

        The rows must have been converted. A data creator's are unknown, so its code stands in.
        """
        if isinstance(feed := self._feed, CreatorFeed):
            source: dict[str, Any] = {"the data creator": feed.creator.open()}
        else:
            assert self.blocks is not None and self.selection is not None
            selection = self.selection
            source = {
                "the rows": (self.blocks.num_rows, self.blocks.stats.unordered_hash),
                "the columns": (
                    as_argument(selection.features) or selection.names,
                    as_argument(selection.labels),
                    selection.weight,
                ),
            }
        size, shuffle, drop_last = self._batch_settings()
        return source | {"batch_size": size, "shuffle": shuffle, "drop_last": drop_last}

    def _batch_settings(self) -> tuple[int, bool | None, bool]:
        size, shuffle, drop_last = vars(self._batching).values()
        return size, shuffle if self.blocks is None else shuffle is not False, drop_last

    def order(self, also: Iterable[object]) -> str:
        """Equal for two supplies that give the same batches. A data creator is taken on trust."""
        rows = "creator" if self.blocks is None else self.blocks.fingerprint
        return " ".join(map(str, (rows, *self._batch_settings(), *also)))

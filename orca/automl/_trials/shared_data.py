"""Inputs for a trial's `fit` that refer to data which the driver converted once for all trials."""

from dataclasses import replace

from learn.data.batches import CreatorFeed, TableFeed
from learn.data.columns import Selection
from learn.errors import DataError
from orca.data._blocks.blocks import Blocks, is_intact
from orca.data._convert.inputs import BatchOptions, CreatorInput, TableInput
from orca.learn._converted_data import ConvertedData


class RowsLostError(DataError):
    """Raised in a trial whose rows were lost with a node. The driver must convert them again."""


class SharedTable(TableInput):
    """Holds references to rows that the driver has converted and checked."""

    def __init__(self, feed: TableFeed, blocks: Blocks) -> None:
        self._feed, self._blocks = feed, replace(blocks, connection=None)

    @property
    def selection(self) -> Selection:  # type: ignore[override]
        return self._feed.selection.open()

    def can_convert_while_workers_start(self) -> bool:
        return False

    def feed(self, batching: BatchOptions, role: str | None) -> tuple[TableFeed, Blocks]:
        if not is_intact(self._blocks):
            raise RowsLostError(
                f"Some of the {role} was on a node that has been lost, and must be converted again."
            )
        return batching.apply_to(self._feed, role), self._blocks


class SharedCreator(CreatorInput):
    """Holds a data creator that the driver has checked."""

    def __init__(self, feed: CreatorFeed) -> None:
        self._feed = feed


def share(data: ConvertedData) -> SharedTable | SharedCreator:
    """Returns an input for trials. Rows are converted the first time, and again after a loss."""
    feed = data.feed()
    if isinstance(feed, CreatorFeed):
        return SharedCreator(feed)
    assert data.blocks is not None
    return SharedTable(feed, data.blocks)

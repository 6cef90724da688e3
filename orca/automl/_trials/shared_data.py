"""An estimator's data, converted once, in a form that all trials can share."""

from dataclasses import replace

from learn.data.batches import CreatorFeed, TableFeed
from learn.data.columns import Selection
from learn.errors import DataError
from orca.data._blocks.blocks import Blocks, is_intact
from orca.data._convert.inputs import BatchOptions, CreatorInput, TableInput
from orca.learn._converted_data import ConvertedData


class RowsLostError(DataError):
    """Only the driver can make them anew."""


class SharedRows(TableInput):
    """References to rows that the driver has converted and checked."""

    def __init__(self, feed: TableFeed, blocks: Blocks) -> None:
        self._feed, self._blocks = feed, replace(blocks, connection=None)

    @property
    def selection(self) -> Selection:  # type: ignore[override]
        return self._feed.selection.open()

    def can_convert_while_workers_start(self) -> bool:
        return False

    def feed(self, batching: BatchOptions, role: str | None) -> tuple[TableFeed, Blocks]:
        if not is_intact(self._blocks):
            raise RowsLostError(f"Some of the {role} went with a lost node.")
        if batching.drop_last and self._blocks.num_rows < batching.size:
            raise DataError(
                f"drop_last leaves no batch: the {role} has {self._blocks.num_rows} rows and "
                f"batch_size is {batching.size}. Lower batch_size, or turn drop_last off."
            )
        feed = replace(
            self._feed,
            batch_size=batching.size,
            shuffle=batching.shuffle is not False,
            drop_last=batching.drop_last,
        )
        return feed, self._blocks


class SharedCreator(CreatorInput):
    def __init__(self, feed: CreatorFeed) -> None:
        self._feed = feed


def shared(supply: ConvertedData) -> SharedRows | SharedCreator:
    """Converts the rows, unless that is done and none has been lost since."""
    feed = supply.feed()
    if isinstance(feed, CreatorFeed):
        return SharedCreator(feed)
    assert supply.blocks is not None
    return SharedRows(feed, supply.blocks)

"""An estimator's data, converted once, in a form that all trials can share."""

from dataclasses import replace

from ray.actor import ActorHandle

from learn.data.batches import CreatorFeed, TableFeed
from learn.data.columns import Selection
from learn.errors import DataError
from orca.data._blocks.blocks import Blocks
from orca.data._convert.inputs import Batching, Creator, Rowset
from orca.learn._converted_data import ConvertedData


class RowsLostError(DataError):
    """Only the driver can make them anew."""


class SharedRows(Rowset):
    """References to rows that the driver has converted and checked."""

    def __init__(self, feed: TableFeed, blocks: Blocks) -> None:
        keepers = tuple(owner for owner in blocks._owners if isinstance(owner, ActorHandle))
        self._feed, self._blocks = feed, replace(blocks, _owners=keepers)

    @property
    def selection(self) -> Selection:  # type: ignore[override]
        return self._feed.selection.open()

    def converts_beside_workers(self) -> bool:
        return False

    def feed(self, batching: Batching, role: str | None) -> tuple[TableFeed, Blocks]:
        if not self._blocks._is_whole():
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


class SharedCreator(Creator):
    def __init__(self, feed: CreatorFeed) -> None:
        self._feed = feed


def shared(supply: ConvertedData) -> SharedRows | SharedCreator:
    """Converts the rows, unless that is done and none has been lost since."""
    feed = supply.feed()
    if isinstance(feed, CreatorFeed):
        return SharedCreator(feed)
    assert supply.blocks is not None
    return SharedRows(feed, supply.blocks)

"""The largest input that is taken. docs/performance.md shows how cost grows up to these."""

from learn.errors import DataError

MOST_COLUMNS = 10_000
MOST_BLOCKS = 1_000_000


def check_columns(count: int) -> None:
    if count > MOST_COLUMNS:
        raise DataError(
            f"This call reads {count:,} columns of a Spark DataFrame, and the limit is "
            f"{MOST_COLUMNS:,}: Spark plans and generates code for each. Keep the values in one "
            "array or vector column, which has no such limit."
        )


def check_blocks(count: int) -> None:
    if count > MOST_BLOCKS:
        raise DataError(
            f"The rows make more than {MOST_BLOCKS:,} blocks, the most that the driver and each "
            "worker keep track of. Each partition makes one for every 8 MiB, and at least one. "
            "coalesce() small partitions, or call fit on a part of the rows at a time."
        )

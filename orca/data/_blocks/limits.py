"""Limits the size of an input. docs/performance.md shows how the cost grows up to these limits."""

from learn.errors import DataError

MAX_COLUMNS = 10_000
MAX_BLOCKS = 1_000_000


def check_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise DataError(
            f"This call reads {count:,} columns of a Spark DataFrame, and the limit is "
            f"{MAX_COLUMNS:,}: Spark plans and generates code for each. Keep the values in one "
            "array or vector column, which has no such limit."
        )


def check_blocks(count: int) -> None:
    if count > MAX_BLOCKS:
        raise DataError(
            f"The rows make more than {MAX_BLOCKS:,} blocks, the most that the driver and each "
            "worker keep track of. Each partition makes one for every 8 MiB, and at least one. "
            "Merge small partitions with coalesce(), or call fit on part of the rows at a time."
        )

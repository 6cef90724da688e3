"""Rows held in Ray's object store."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from learn.data.block_reader import RemoteBlocks
from learn.data.table_stats import TableStats

# Half a chunk of the plan's: a window reads the whole of each block that it has rows in.
BLOCK_BYTES = 8 << 20
_ANSWER_SECONDS = 120.0


@dataclass(frozen=True, eq=False, repr=False)
class Blocks:
    """A handle on rows in Ray's object store. They live as long as it does, with or without Spark.

    Made by `orca.data.to_blocks`, and accepted by `fit` and `evaluate` in place of a DataFrame.
    """

    schema: pa.Schema
    _refs: tuple[Any, ...]  # an ObjectRef to a pyarrow.Table for each block, in row order
    _rows: tuple[int, ...]
    _survey: TableStats
    _owners: tuple[Any, ...]  # whatever must stay alive for the references to stay valid
    _dealer: RemoteBlocks | None = None

    @staticmethod
    def _of(
        schema: pa.Schema,
        blocks: Sequence[tuple[Any, int]],
        survey: TableStats,
        owners: Sequence[Any] = (),
        dealer: RemoteBlocks | None = None,
    ) -> Blocks:
        """`blocks` has a reference and a number of rows for each."""
        return Blocks(
            schema,
            tuple(ref for ref, _ in blocks),
            tuple(rows for _, rows in blocks),
            survey,
            tuple(owners),
            dealer,
        )

    @property
    def num_rows(self) -> int:
        """Over all the blocks."""
        return self._survey.rows

    @property
    def fingerprint(self) -> str:
        """A hash of the values in their order. It does not depend on the partitions."""
        return self._survey.fingerprint

    def _is_whole(self) -> bool:
        """Whether the keepers live. A block goes with the one that put it."""
        import ray

        keepers = [owner for owner in self._owners if isinstance(owner, ray.actor.ActorHandle)]
        try:
            ray.get([keeper.ping.remote() for keeper in keepers], timeout=_ANSWER_SECONDS)
        except ray.exceptions.RayError:
            return False
        return True

    def __repr__(self) -> str:
        return f"Blocks({self.num_rows:,} rows of {', '.join(self.schema.names)})"


def cut(table: pa.Table) -> Iterator[pa.Table]:
    """Splits a table into tables of about BLOCK_BYTES, with one chunk a column."""
    step = max(1, table.num_rows * BLOCK_BYTES // max(1, table.nbytes))
    for start in range(0, table.num_rows, step):
        yield table.slice(start, step).combine_chunks()

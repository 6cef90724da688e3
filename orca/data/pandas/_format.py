"""What a file format must offer, and the pieces that files are cut into."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import pandas as pd

from orca.data.pandas._files import File


@dataclass(frozen=True)
class Limit:
    """Where a piece ends."""

    size: float = float("inf")
    rows: float = float("inf")


@dataclass(frozen=True)
class Piece:
    """Whole rows of one file. It becomes one shard."""

    file: File
    rows: int
    content: Any
    outline: Any = None  # what the driver must know of the file


class Format(Protocol):
    @property
    def is_text(self) -> bool:
        """Whether types are inferred from spelling, so that a mixed column is text."""

    def cut(self, file: File, limit: Limit) -> Iterator[Piece]:
        """Checks the file as it goes. It gives at least one piece."""

    def parse(self, piece: Piece, unconverted: Collection[Any]) -> pd.DataFrame:
        """With no integer rounded, and with the values of those columns as the file has them."""


def gathered(file: File, records: Iterable[str], limit: Limit) -> Iterator[Piece]:
    """Pieces whose content is a list of records."""
    batch: list[str] = []
    size = 0
    for record in records:
        if size >= limit.size or len(batch) >= limit.rows:
            yield Piece(file, len(batch), batch)
            batch, size = [], 0
        batch.append(record)
        size += len(record)
    yield Piece(file, len(batch), batch)

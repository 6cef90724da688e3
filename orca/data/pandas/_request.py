"""What a call of a reader asks for, and the interface that each file format implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import pandas as pd

from learn.errors import ArgumentError
from orca.data.pandas._columns import ColumnOptions, format_names
from orca.data.pandas._files import DataFile


class ChunkLimit(NamedTuple):
    """The size at which a chunk ends. A chunk is whole rows of one file, and becomes one shard."""

    size: float  # in bytes or characters
    rows: int | None

    def batches(self, sized_items: Iterable[tuple[Any, float]]) -> Iterator[list[Any]]:
        """Groups (item, size) pairs into one list for each chunk. There is always at least one."""
        batch: list[Any] = []
        total = 0.0
        for item, size in sized_items:
            if total >= self.size or len(batch) == self.rows:
                yield batch
                batch, total = [], 0
            batch.append(item)
            total += size
        yield batch


class Format(ABC):
    # Whether types are inferred from how values are spelt, so that a mixed column is text.
    is_untyped: ClassVar[bool] = False

    @abstractmethod
    def read(
        self, file: DataFile, limit: ChunkLimit, dtypes: dict[Any, Any]
    ) -> Iterator[pd.DataFrame]:
        """Parses a file in an executor, and yields at least one frame. No integer is rounded.

        `dtypes` overrides the inferred types, when a first read has shown that they do not agree.
        """

    def split(self, file: DataFile, size: float) -> list[DataFile]:
        """Returns the splits of a file that separate tasks can read, or only the file itself.

        If a split ends within a row, `read` must raise an InputError for it.
        """
        return [file]

    def check_files(self, first_frames: dict[DataFile, pd.DataFrame]) -> None:  # noqa: B027
        """Compares the files on the driver. It gets each one's first frame, without the rows."""


FormatType = TypeVar("FormatType", bound=Format)


@dataclass(frozen=True)
class ReadRequest(Generic[FormatType]):
    files: list[DataFile]
    format: FormatType
    options: ColumnOptions
    spark_options: dict[str, Any]  # If there are any, Spark's parser converts the values.
    columns: list[Any] | None = None  # Only a CSV file's are known before it is parsed.
    names: list[Any] | None = None  # These replace the names in JSON files, in order.

    def final_names(self, columns: list[Any]) -> dict[Any, Any]:
        """Maps each column to its name in the result. Those of key=value folders keep theirs."""
        final = {name: name for name in columns}
        if self.names is None:
            return final
        from_folders = {name for file in self.files for name in file.folder_columns}
        old_names = [name for name in columns if name not in from_folders]
        if len(old_names) != len(self.names):
            raise ArgumentError(
                f"names has {len(self.names)} names for the {len(old_names)} columns "
                f"{format_names(old_names)}. Give one for each column, in that order, and choose "
                "among them with usecols."
            )
        # Spark sorts JSON's columns by name, so a program that was written for it may expect that.
        for old, new in zip(old_names, self.names, strict=True):
            if new != old and new in columns:
                raise ArgumentError(
                    f"names would rename the column {old!r} to {new!r}, which is the name of "
                    f"another column. Give the names in the order {format_names(old_names)}, or "
                    "rename the columns after reading."
                )
            final[old] = new
        return final

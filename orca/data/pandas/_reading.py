"""One call of a reader, as the steps that its tasks take. None of them needs Spark."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from learn.errors import DataError
from orca.data.pandas._dtypes import Plan, Seen, survey
from orca.data.pandas._files import File, folder_columns
from orca.data.pandas._format import Format, Piece
from orca.data.pandas._shaping import Shaping


@dataclass(frozen=True)
class Reading:
    files: list[File]
    format: Format
    shaping: Shaping
    spark_options: dict[str, Any] = field(default_factory=dict)
    columns: list[Any] | None = None  # where the first file's head tells them

    def survey(self, piece: Piece) -> dict[Any, Seen]:
        return {name: survey(column) for name, column in self._parsed(piece, frozenset()).items()}

    def plan(self, surveys: list[dict[Any, Seen]]) -> Plan:
        columns = self.columns or list(dict.fromkeys(name for found in surveys for name in found))
        if not columns:
            raise DataError(f"{self.files[0]} holds no data, and no columns. Check the path.")
        return Plan.of(columns, surveys, self.shaping, is_text=self.format.is_text)

    def shard(self, piece: Piece, plan: Plan) -> pd.DataFrame | pd.Series:
        return self.shaping.arranged(
            plan.applied(self._parsed(piece, plan.unconverted)), plan.index
        )

    def _parsed(self, piece: Piece, unconverted: frozenset[Any]) -> pd.DataFrame:
        frame = self.format.parse(piece, unconverted)
        if piece.file.keys:
            row = self._keys.iloc[[self.files.index(piece.file)] * len(frame)]
            frame = frame.join(
                row.drop(columns=frame.columns, errors="ignore").set_axis(frame.index)
            )
        return frame

    @cached_property
    def _keys(self) -> pd.DataFrame:
        return folder_columns(self.files)

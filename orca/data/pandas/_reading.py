"""One call of a reader, as the steps that its tasks take. None of them needs Spark."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd

from learn.errors import ArgumentError, DataError
from orca.data.pandas._dtypes import Plan, Seen, survey
from orca.data.pandas._files import File, folder_columns
from orca.data.pandas._format import Format, Piece
from orca.data.pandas._shaping import Shaping, listed


@dataclass(frozen=True)
class Reading:
    files: list[File]
    format: Format
    shaping: Shaping
    spark_options: dict[str, Any] = field(default_factory=dict)
    columns: list[Any] | None = None  # where the first file's head tells them
    names: list[Any] | None = None  # that replace the files' own, in order

    def survey(self, piece: Piece) -> dict[Any, Seen]:
        return {name: survey(column) for name, column in self._parsed(piece, frozenset()).items()}

    def plan(self, surveys: list[dict[Any, Seen]]) -> Plan:
        columns = self.columns or list(dict.fromkeys(name for found in surveys for name in found))
        if not columns:
            raise DataError(f"{self.files[0]} holds no data, and no columns. Check the path.")
        renamed = self.renamed(columns)
        columns = [renamed.get(name, name) for name in columns]
        surveys = [{renamed.get(name, name): s for name, s in found.items()} for found in surveys]
        plan = Plan.of(columns, surveys, self.shaping, is_text=self.format.is_text)
        return replace(plan, renamed=renamed)

    def renamed(self, columns: list[Any]) -> dict[Any, Any]:
        """Pairs the files' columns with `names`. Those from key=value folders keep their names."""
        if self.names is None:
            return {}
        own = [name for name in columns if name not in self._keys.columns]
        if len(own) != len(self.names):
            raise ArgumentError(
                f"names has {len(self.names)} names for the {len(own)} columns {listed(own)}. "
                "Give one for each column, in that order, and choose among them with usecols."
            )
        renamed = dict(zip(own, self.names, strict=True))
        # Spark sorts JSON's columns by name, so a program that was written for it may expect that.
        for old, new in renamed.items():
            if new != old and new in columns:
                raise ArgumentError(
                    f"names would rename the column {old!r} to {new!r}, which is the name of "
                    f"another column. Give the names in the order {listed(own)}, or rename the "
                    "columns after reading."
                )
        return renamed

    def shard(self, piece: Piece, plan: Plan) -> pd.DataFrame | pd.Series:
        old_names = {new: old for old, new in plan.renamed.items()}
        unconverted = frozenset(old_names.get(name, name) for name in plan.unconverted)
        return self.shaping.arranged(plan.applied(self._parsed(piece, unconverted)), plan.index)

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

"""What the driver knows about shards without seeing their rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import pandas as pd

from orca.data._shards import forms, rows

FRAME, SERIES = "DataFrame", "Series"


@dataclass
class Survey:
    # For each partition, the length of each of its shards.
    lengths: list[list[int]] = field(default_factory=list)
    # These two are sets that keep their order.
    kinds: dict[str, None] = field(default_factory=dict)
    forms: dict[forms.Form, None] = field(default_factory=dict)
    # Of tuples and lists.
    widths: set[int] = field(default_factory=set)
    # Whether every shard is made of arrays that have one length.
    has_rows: bool = True
    # Whether every shard is a frame, a Series or a training shard.
    are_tables: bool = True
    # Whether every shard is a list whose items are its rows.
    are_plain_lists: bool = True
    # The total, if each tuple or list of arrays is one example.
    uncut_total: int = 0

    @staticmethod
    def of_partition(shards: Iterable[Any]) -> Iterator[Survey]:
        survey = Survey([[]])
        for shard in shards:
            survey._add(shard)
        yield survey

    @staticmethod
    def of_all(partitions: Iterable[Survey]) -> Survey:
        whole = Survey()
        for part in partitions:
            whole.lengths += part.lengths
            whole.kinds |= part.kinds
            whole.forms |= part.forms
            whole.widths |= part.widths
            whole.has_rows &= part.has_rows
            whole.are_tables &= part.are_tables
            whole.are_plain_lists &= part.are_plain_lists
            whole.uncut_total += part.uncut_total
        return whole

    @property
    def shard_lengths(self) -> list[int]:
        return [length for partition in self.lengths for length in partition]

    @property
    def total(self) -> int:
        return sum(self.shard_lengths)

    @property
    def starts(self) -> list[int]:
        """The number of each partition's first row."""
        return list(accumulate(map(sum, self.lengths), initial=0))

    def _add(self, shard: Any) -> None:
        known = (pd.DataFrame, pd.Series, dict, tuple, list)
        kind = next((kind for kind in known if isinstance(shard, kind)), type(shard))
        self.kinds[kind.__name__] = None
        if kind in (pd.DataFrame, pd.Series):
            self.forms[forms.form_of(shard)] = None
        if kind in (tuple, list):
            self.widths.add(len(shard))
        if (length := rows.count(shard)) is None:
            self.has_rows = False
            length = _length(shard)
        self.lengths[0].append(length)
        self.are_tables &= _is_table(shard)
        self.are_plain_lists &= rows.is_plain_list(shard)
        is_one = kind in (tuple, list) and (rows.count(shard) is not None or rows.is_ragged(shard))
        self.uncut_total += 1 if is_one else length


def _is_table(shard: Any) -> bool:
    if isinstance(shard, dict) and "x" in shard:
        return rows.count([shard[role] for role in "xy" if role in shard]) is not None
    return isinstance(shard, pd.DataFrame | pd.Series)


def _length(shard: Any) -> int:
    if isinstance(shard, tuple | dict | str | bytes):  # one record
        return 1
    try:
        return len(shard)
    except TypeError:
        return 1

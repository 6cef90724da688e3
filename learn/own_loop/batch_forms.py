"""The two forms of a batch: a dict by column name, or a model's inputs and labels."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from learn.data.columns import ColumnGroup, InputSignature, Selection
from learn.data.decode import Value, decode, gather
from learn.data.decoded_rows import DecodedRows
from learn.errors import DataError

# Makes the batch of the rows at these positions in a decoded table.
Gather = Callable[[np.ndarray], Any]


class Form(Protocol):
    """Equal forms make equal batches, so a decoded table serves them all."""

    @property
    def names(self) -> list[str]: ...

    def decode(self, table: pa.Table) -> Gather: ...


@dataclass(frozen=True)
class ByName:
    names: list[str]
    floats: str | None  # None: each column keeps its precision
    keeps_uint64: bool = True  # if not, it becomes int64 as the other integers do

    def decode(self, table: pa.Table) -> Gather:
        floats = None if self.floats is None else np.dtype(self.floats)
        columns = {name: decode(table[name], floats) for name in self.names}
        if not self.keeps_uint64:
            _check_fit_int64(table, self.names)
        return lambda positions: {
            name: _with_int64(gather(column, positions), self.keeps_uint64)
            for name, column in columns.items()
        }


@dataclass(frozen=True)
class ForModel:
    """`(x, y)`, or `x` where there are no labels."""

    selection: Selection
    floats: str

    @property
    def names(self) -> list[str]:
        return self.selection.names

    def decode(self, table: pa.Table) -> Gather:
        selection = self.selection
        input_signature = InputSignature(
            one_input=_is_flat(selection.features),
            one_label=_is_flat(selection.labels),
            takes_text=True,
            floats=self.floats,
        )
        rows = DecodedRows([table], len(table), selection, input_signature)

        def gather_batch(positions: np.ndarray) -> Any:
            batch = rows.batch(positions)
            x = _argument(batch.features, batch.feature_groups)
            return (x, _argument(batch.labels, batch.label_groups)) if batch.labels else x

        return gather_batch


def map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    """A list is a leaf: it holds a column's rows."""
    if isinstance(batch, Mapping):
        return {key: map_leaves(function, member) for key, member in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map_leaves(function, member) for member in batch)
    return function(batch)


def _is_flat(groups: tuple[ColumnGroup, ...]) -> bool:
    return all(group.form == "single" for group in groups)


def _argument(values: list[Value], groups: tuple[ColumnGroup, ...]) -> Any:
    if groups[0].key is not None:
        return {group.key: value for group, value in zip(groups, values, strict=True)}
    return values[0] if len(values) == 1 else tuple(values)


def _with_int64(value: Value, keeps_uint64: bool) -> Value:
    if isinstance(value, dict):
        return {key: _with_int64(member, keeps_uint64) for key, member in value.items()}
    if value.dtype.kind not in "iu" or (keeps_uint64 and value.dtype == np.uint64):
        return value
    return value.astype(np.int64, copy=False)


def _check_fit_int64(table: pa.Table, names: list[str]) -> None:
    for name in names:
        if "uint64" in str(table[name].type) and _would_wrap(decode(table[name], None)):
            raise DataError(
                f"Column {name!r} has values of 2**63 or more, which an int64 tensor cannot hold. "
                "Map them to smaller ones in transform=, or read them with iter_batches."
            )


def _would_wrap(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_would_wrap, value.values()))
    is_unsigned = isinstance(value, np.ndarray) and value.dtype == np.uint64
    return is_unsigned and int(value.max(initial=0)) >= 2**63

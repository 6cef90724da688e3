"""Which columns go where in a batch: the column rules, the same for every framework."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from learn.data import column_checks, whole_numbers
from learn.data.arrow_types import element_type
from learn.data.decode import Value, decode, gather
from learn.data.prefetch import one_ahead
from learn.data.stacking import Stack, stacked
from learn.errors import DataError

Transform = Callable[[dict[str, Any]], Mapping[str, Any]]

_RUN_BYTES = 8 << 20
# Each batch of a run is aligned as the first is, since that can change a product's last bit.
_ALIGNED_ROWS = 16


@dataclass(frozen=True)
class Slot:
    """The columns behind one argument of the model or the loss."""

    names: tuple[str, ...]
    form: Literal["single", "stacked", "dict"] = "single"
    keys: tuple[str, ...] = ()  # of a dict, one for each name
    key: str | None = None  # the model's own name for the argument, where the call gave one


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The columns that a call asked for."""

    features: tuple[Slot, ...]
    labels: tuple[Slot, ...] = ()
    weight: str | None = None
    transform: Transform | None = None
    allow_nan: bool = False
    allow_ragged: bool = False  # for a collate function to pad

    @property
    def names(self) -> list[str]:
        names = [name for slot in self.features + self.labels for name in slot.names]
        return list(dict.fromkeys(names + ([] if self.weight is None else [self.weight])))


@dataclass(frozen=True, kw_only=True)
class InputSignature:
    """What a model and its loss take."""

    one_input: bool = False
    one_label: bool = False
    takes_text: bool = False
    takes_ragged: bool = False  # in any of its inputs
    floats: str = "float32"
    # The type that float features are cast to afterwards, for a model in half precision.
    narrowed_to: str | None = None


@dataclass(frozen=True)
class Batch:
    features: list[Value]
    labels: list[Value]
    weight: np.ndarray | None
    # Where each came from, for a model that takes its arguments by name.
    feature_slots: tuple[Slot, ...] = ()
    label_slots: tuple[Slot, ...] = ()
    # For each stacked column, how many values of a row are its own.
    widths: Mapping[str, int] = field(default_factory=dict)

    def __len__(self) -> int:
        first = self.features[0]
        while isinstance(first, dict):
            first = next(iter(first.values()))
        return len(first)

    def __getitem__(self, rows: slice) -> Batch:
        return Batch(
            [_sliced(value, rows) for value in self.features],
            [_sliced(value, rows) for value in self.labels],
            None if self.weight is None else self.weight[rows],
            self.feature_slots,
            self.label_slots,
            self.widths,
        )


class Rows:
    """Tables decoded once, from which batches are gathered by position."""

    def __init__(
        self,
        tables: Iterable[pa.Table],
        rows: int,
        selection: Selection,
        input_signature: InputSignature,
    ) -> None:
        """There is at least one table, and they have `rows` rows in all."""
        self._selection = selection
        self._input_signature = input_signature
        self._floats = np.dtype(input_signature.floats)
        self._features = (
            _merged(selection.features) if input_signature.one_input else selection.features
        )
        self._labels = _merged(selection.labels) if input_signature.one_label else selection.labels
        stacks: dict[Slot, Stack] = {}
        apart: dict[str, list[pa.Array]] = {}
        decimals: list[str] = []
        for number, table in enumerate(tables):
            if not number:
                stacks = {
                    slot: Stack(slot.names, rows, self._floats, self._held_as(slot))
                    for slot in self._stacked_early(table)
                }
                apart = {name: [] for s in self._slots() if s not in stacks for name in s.names}
                decimals = self._decimal_features(table)
            for name in decimals:
                seen_as = input_signature.floats if selection.transform is None else "float64"
                whole_numbers.check_decimals(name, table[name], seen_as)
            for stack in stacks.values():
                stack.add(table)
            for name, chunks in apart.items():
                chunks += table[name].chunks or [table[name].combine_chunks()]
        floats = self._floats if selection.transform is None else None
        self._stacks = {slot: stack.array for slot, stack in stacks.items()}
        self._widths = {n: w for stack in stacks.values() for n, w in stack.widths.items()}
        self._columns = {n: decode(pa.chunked_array(apart.pop(n)), floats) for n in list(apart)}

    def _held_as(self, slot: Slot) -> str:
        narrowed_to = self._input_signature.narrowed_to if slot in self._features else None
        return narrowed_to or self._input_signature.floats

    def _decimal_features(self, table: pa.Table) -> list[str]:
        found = {f.name for f in table.schema if pa.types.is_decimal(element_type(f.type))}
        return [name for slot in self._features for name in slot.names if name in found]

    def _stacked_early(self, table: pa.Table) -> list[Slot]:
        """A vector may have to stay sparse, and a transform needs its columns apart."""
        vectors = {column.name for column in table.schema if pa.types.is_struct(column.type)}
        wanted = (s for s in self._slots() if s.form == "stacked" and vectors.isdisjoint(s.names))
        return list(wanted) if self._selection.transform is None else []

    def batches(self, positions: list[np.ndarray]) -> Iterator[Batch]:
        """Another thread gathers small ones many at a time.

        A transform stays on the caller's, where its random draws fall in the order of the steps.
        """
        count = 0
        if self._selection.transform is None and len(positions) > 1:
            row = self.batch(positions[0][:1])
            stride = -(-max(map(len, positions)) // _ALIGNED_ROWS) * _ALIGNED_ROWS
            count = _RUN_BYTES // max(1, stride * sum(map(_nbytes, row.features + row.labels)))
        if count < 2:
            yield from map(self.batch, positions)
            return

        def gathered(run: list[np.ndarray]) -> list[Batch]:
            padded = np.full((len(run), stride), run[0][0])
            for line, own in zip(padded, run, strict=True):
                line[: len(own)] = own
            whole = self.batch(padded.ravel())
            return [whole[n * stride : n * stride + len(own)] for n, own in enumerate(run)]

        runs = (gathered(positions[i : i + count]) for i in range(0, len(positions), count))
        for batches in one_ahead(runs) if len(positions) > count else runs:
            yield from batches

    def batch(self, positions: np.ndarray) -> Batch:
        values = {name: gather(column, positions) for name, column in self._columns.items()}
        if self._selection.transform is not None:
            values = self._transformed(self._selection.transform, values, len(positions))
        filled = [self._fill(slot, values, positions) for slot in self._slots()]
        split, end = len(self._features), len(self._features) + len(self._labels)
        weight = self._weight(filled[end]) if len(filled) > end else None
        late = {n: _width(value) for n, value in values.items() if isinstance(value, np.ndarray)}
        widths = self._widths | late if late else self._widths
        return Batch(
            filled[:split], filled[split:end], weight, self._features, self._labels, widths
        )

    def _slots(self) -> Iterator[Slot]:
        yield from self._features + self._labels
        if self._selection.weight is not None:
            yield Slot((self._selection.weight,))

    def _fill(self, slot: Slot, values: dict[str, Value], positions: np.ndarray) -> Value:
        if slot in self._stacks:
            return self._stacks[slot].take(positions, axis=0)
        if slot.form == "stacked":
            return stacked(slot.names, values, self._floats, self._held_as(slot))
        members = [_widened(name, values[name], self._floats) for name in slot.names]
        return dict(zip(slot.keys, members, strict=True)) if slot.form == "dict" else members[0]

    def _weight(self, value: Value) -> np.ndarray:
        if isinstance(value, dict) or value.size != len(value) or value.dtype == object:
            raise DataError(f"weight_col {self._selection.weight!r} must hold one number a row.")
        return value.reshape(-1).astype(self._floats)

    def _transformed(
        self, transform: Transform, values: dict[str, Value], rows: int
    ) -> dict[str, Value]:
        result = transform({name: _widened(name, value, None) for name, value in values.items()})
        if not isinstance(result, Mapping) or set(result) != set(values):
            got = sorted(result, key=str) if isinstance(result, Mapping) else type(result).__name__
            raise DataError(
                f"transform= must return a dict with the keys that it was given, {list(values)}, "
                f"and returned {got}. To make several inputs of one column, return a dict for it."
            )
        rules = {
            "allow_nan": self._selection.allow_nan,
            "takes_text": self._input_signature.takes_text,
            "takes_ragged": self._input_signature.takes_ragged,
        }
        return {
            name: column_checks.checked(name, value, rows, **rules)
            for name, value in result.items()
        }


def _merged(slots: tuple[Slot, ...]) -> tuple[Slot, ...]:
    if len(slots) < 2 or slots[0].key:
        return slots
    return (replace(slots[0], names=sum((slot.names for slot in slots), ()), form="stacked"),)


def _width(value: np.ndarray) -> int:
    return value.shape[1] if value.ndim > 1 else 1


def _widened(name: str, value: Value, floats: np.dtype | None) -> Value:
    """`floats` is None for a transform, which gets floats and uint64 as they are."""
    if isinstance(value, dict):
        return {key: _widened(name, member, floats) for key, member in value.items()}
    if value.dtype.kind in "iu" and (floats is not None or value.dtype != np.uint64):
        value = whole_numbers.as_int64(name, value)
    elif value.dtype.kind == "f" and floats is not None:
        value = value.astype(floats, copy=False)
    return np.require(value, requirements=["C", "W"])


def _nbytes(value: Value) -> int:
    return sum(map(_nbytes, value.values())) if isinstance(value, dict) else value.nbytes


def _sliced(value: Value, rows: slice) -> Value:
    if isinstance(value, dict):
        return {key: _sliced(member, rows) for key, member in value.items()}
    return np.ascontiguousarray(value[rows])

"""Turns a call's column arguments into a Selection, and checks them against the data's names."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from learn.columns import Selection, Slot, Transform
from learn.errors import ArgumentError

_SHOWN_NAMES = 20


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The column arguments of a call, as the user gave them."""

    feature_cols: Any = None
    label_cols: Any = None
    weight_col: Any = None
    transform: Transform | None = None
    allow_nan: bool = False
    needs_labels: bool = False
    takes_text: bool = False
    takes_ragged: bool = False
    takes_names: bool = False  # whether the columns may be given as a dict, by the model's names

    def __post_init__(self) -> None:
        if self.transform is not None and not callable(self.transform):
            raise ArgumentError(
                f"transform= takes a function of a dict of arrays, not {self.transform!r}."
            )

    def among(self, available: Sequence[str]) -> Selection:
        for argument, needed in (("feature_cols", True), ("label_cols", self.needs_labels)):
            if needed and not self._slots(argument, available):
                raise ArgumentError(f"Pass {argument}=, from the columns {_listed(available)}.")
        weight = self.weight_col
        return self.select(
            self._slots("feature_cols", available),
            self._slots("label_cols", available),
            None if weight is None else checked_name("weight_col", weight, available),
        )

    def _slots(self, argument: str, available: Sequence[str]) -> tuple[Slot, ...]:
        given = getattr(self, argument)
        if not (self.takes_names and isinstance(given, Mapping)):
            return _slots(argument, given, available)
        slots = _slots(argument, list(given.values()), available)
        return tuple(replace(slot, key=str(key)) for key, slot in zip(given, slots, strict=True))

    def select(
        self, features: tuple[Slot, ...], labels: tuple[Slot, ...], weight: str | None
    ) -> Selection:
        return Selection(
            features=features,
            labels=labels,
            weight=weight,
            transform=self.transform,
            allow_nan=self.allow_nan,
            allow_ragged=self.takes_ragged,
        )


class AllColumns(Columns):
    """Takes every column where none is named."""

    def among(self, available: Sequence[str]) -> Selection:
        wanted = list(available) if self.feature_cols is None else self.feature_cols
        return Columns(feature_cols=wanted).among(available)


def _slots(argument: str, given: Any, available: Sequence[str]) -> tuple[Slot, ...]:
    if given is None:
        return ()
    if isinstance(given, set | frozenset | Mapping):
        raise ArgumentError(f"{argument}= takes a list, whose order is the model's, not {given!r}.")
    slots = []
    for item in given if _is_several(given) else [given]:
        members = list(item) if _is_several(item) else [item]
        if not members:
            raise ArgumentError(
                f"{argument}= holds an empty list. Name the columns to stack in it."
            )
        names = tuple(checked_name(argument, member, available) for member in members)
        slots.append(Slot(names, "stacked" if _is_several(item) else "single"))
    return tuple(slots)


def _is_several(value: Any) -> bool:
    # By its type, since a Spark Column answers to every attribute and then refuses to iterate.
    is_spark_column = type(value).__module__.startswith("pyspark.")
    return (
        isinstance(value, Iterable) and not isinstance(value, str | bytes) and not is_spark_column
    )


def checked_name(argument: str, name: Any, available: Sequence[str]) -> str:
    if not isinstance(name, str | Integral):  # pandas may have numbers for names
        raise ArgumentError(f"{argument}= takes column names, not {name!r}.")
    name = str(name)
    if (count := available.count(name)) == 1:
        return name
    if count:
        raise ArgumentError(f"The data has {count} columns called {name!r}. Rename or drop one.")
    by_lower = {known.lower(): known for known in available}
    nearest = difflib.get_close_matches(name.lower(), by_lower, 1, cutoff=0.5)
    hint = f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""
    raise ArgumentError(
        f"{argument}= names {name!r}, which is not a column.{hint} The columns are "
        f"{_listed(available)}."
    )


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN_NAMES} more" if len(names) > _SHOWN_NAMES else ""
    return f"{list(names[:_SHOWN_NAMES])}{more}"

"""Turns a call's column arguments into a Selection, and checks them against the data's names."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from learn.data.columns import ColumnGroup, Selection, Transform
from learn.errors import ArgumentError
from orca.data._convert.names import matching

_SHOWN_NAMES = 20


@dataclass(frozen=True, kw_only=True)
class ColumnArguments:
    """The column arguments of a call, as the user gave them."""

    feature_cols: Any = None
    label_cols: Any = None
    weight_col: Any = None
    transform: Transform | None = None
    allow_nan: bool = False
    needs_labels: bool = False
    takes_text: bool = False
    takes_ragged: bool = False
    # Asked only when a ragged column turns up, since it builds the model on the driver.
    has_ragged_inputs: Callable[[], bool] | None = None
    takes_names: bool = False  # whether the columns may be given as a dict, by the model's names
    # The last fit's columns. They stand in for omitted ones, and fix the order of given ones.
    last_feature_cols: Any = None
    last_label_cols: Any = None

    def __post_init__(self) -> None:
        if self.transform is not None and not callable(self.transform):
            raise ArgumentError(
                f"transform= takes a function of a dict of arrays, not {self.transform!r}."
            )

    def resolve(self, available: Sequence[str]) -> Selection:
        weight = self.weight_col
        return self.select(
            self._groups("feature_cols", available, needed=True),
            self._groups("label_cols", available, needed=self.needs_labels),
            None if weight is None else check_column_name("weight_col", weight, available),
        )

    def names_arrays_in(self, arrays: Mapping[Any, Any]) -> bool:
        """Returns whether the dict's arrays are columns by name, rather than "x" and "y"."""
        last = _flattened(self.last_feature_cols or [])
        has_last = last not in ([], ["x"]) and set(last) <= set(map(str, arrays))
        return self.feature_cols is not None or has_last

    def _groups(
        self, argument: str, available: Sequence[str], *, needed: bool
    ) -> tuple[ColumnGroup, ...]:
        given, last = getattr(self, argument), getattr(self, f"last_{argument}")
        groups: tuple[ColumnGroup, ...] = ()
        if given is not None:
            groups = self._groups_of(argument, given, available)
            _check_order(argument, as_argument(groups), last)
        elif last is not None:
            with suppress(ArgumentError):  # this data does not have them
                groups = self._groups_of(argument, last, available)
        if needed and not groups:
            hint = f" The last fit had {argument}={last}." if last else ""
            raise ArgumentError(f"Pass {argument}=, from the columns {_listed(available)}.{hint}")
        return groups

    def _groups_of(
        self, argument: str, given: Any, available: Sequence[str]
    ) -> tuple[ColumnGroup, ...]:
        if not (self.takes_names and isinstance(given, Mapping)):
            return _groups(argument, given, available)
        groups = _groups(argument, list(given.values()), available)
        return tuple(replace(group, key=str(key)) for key, group in zip(given, groups, strict=True))

    def select(
        self, features: tuple[ColumnGroup, ...], labels: tuple[ColumnGroup, ...], weight: str | None
    ) -> Selection:
        return Selection(
            features=features,
            labels=labels,
            weight=weight,
            transform=self.transform,
            allow_nan=self.allow_nan,
            allow_ragged=self.takes_ragged,
        )


class AllColumns(ColumnArguments):
    """Takes every column where none is named."""

    def resolve(self, available: Sequence[str]) -> Selection:
        wanted = list(available) if self.feature_cols is None else self.feature_cols
        return ColumnArguments(feature_cols=wanted).resolve(available)


def as_argument(groups: tuple[ColumnGroup, ...]) -> Any:
    """Returns the groups as a value of `feature_cols=`, or None if they are not named columns."""
    if not groups or any(group.form == "dict" for group in groups):
        return None
    items = [list(group.names) if group.form == "stacked" else group.names[0] for group in groups]
    keys = [group.key for group in groups]
    return items if keys[0] is None else dict(zip(keys, items, strict=True))


def _check_order(argument: str, given: Any, last: Any) -> None:
    """Refuses the last fit's columns in another order, since the model reads them by position."""
    if not (given and last) or isinstance(given, dict) != isinstance(last, dict):
        return
    now, before = ([name.lower() for name in _flattened(columns)] for columns in (given, last))
    if now != before and sorted(now) == sorted(before):
        raise ArgumentError(
            f"The model was fitted with {argument}={last}, and this call has the same columns in "
            f"another order: {given}. Use the order of the fit, or leave out {argument}=."
        )


def _flattened(columns: Any) -> list[str]:
    items = [columns[key] for key in sorted(columns)] if isinstance(columns, dict) else columns
    return [name for item in items for name in ([item] if isinstance(item, str) else item)]


def _groups(argument: str, given: Any, available: Sequence[str]) -> tuple[ColumnGroup, ...]:
    if given is None:
        return ()
    if isinstance(given, set | frozenset | Mapping):
        raise ArgumentError(f"{argument}= takes a list, whose order is the model's, not {given!r}.")
    groups = []
    for item in given if _is_several(given) else [given]:
        members = list(item) if _is_several(item) else [item]
        if not members:
            raise ArgumentError(
                f"{argument}= holds an empty list. Name the columns to stack in it."
            )
        names = tuple(check_column_name(argument, member, available) for member in members)
        groups.append(ColumnGroup(names, "stacked" if _is_several(item) else "single"))
    return tuple(groups)


def _is_several(value: Any) -> bool:
    # By its type, since a Spark Column answers to every attribute and then refuses to iterate.
    is_spark_column = type(value).__module__.startswith("pyspark.")
    return (
        isinstance(value, Iterable) and not isinstance(value, str | bytes) and not is_spark_column
    )


def check_column_name(argument: str, name: Any, available: Sequence[str]) -> str:
    if not isinstance(name, str | Integral):  # pandas may have numbers for names
        raise ArgumentError(f"{argument}= takes column names, not {name!r}.")
    name = str(name)
    if len(found := matching(name, available)) == 1:
        return name
    if name in found:
        raise ArgumentError(
            f"The data has {len(found)} columns called {name!r}. Rename or drop one."
        )
    if found:
        raise ArgumentError(
            f"In {argument}=, {name!r} is ambiguous, because Spark ignores case and has the "
            f"columns {found}. Spell it exactly as one of them."
        )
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

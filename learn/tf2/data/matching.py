"""Pairs the columns of a call with a model's inputs or outputs, by name or by place."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from learn.data.columns import ColumnGroup
from learn.errors import DataError


def named(tensors: Any, names: list[str] | None) -> dict[str, Any]:
    """In tf.nest's order, which sorts a dict."""
    flat = tf.nest.flatten(tensors)
    if isinstance(tensors, Mapping) and len(tensors) == len(flat):
        names = sorted(tensors)
    elif not names or len(set(names)) != len(flat):
        names = [getattr(t, "name", None) or str(n) for n, t in enumerate(flat)]
        names = names if len(set(names)) == len(flat) else list(map(str, range(len(flat))))
    return (_ByKey if isinstance(tensors, Mapping) else dict)(zip(names, flat, strict=True))


class _ByKey(dict[str, Any]):
    """Inputs or outputs that the model keeps in a dict, and that so have no order."""


class Given(NamedTuple):
    """What a call gives for one input or output."""

    value: Any
    columns: tuple[str, ...]

    @property
    def shown(self) -> str:
        return ", ".join(map(repr, self.columns))


def as_given(values: list[Any], groups: tuple[ColumnGroup, ...]) -> Any:
    """For a model that declares nothing."""
    if groups[0].key:
        return {group.key: value for group, value in zip(groups, values, strict=True)}
    return values[0] if len(values) == 1 else tuple(values)


def without_labels(x: Any) -> Any:
    """Returns a step's data for these features. As in Keras, a dict goes to the step as it is."""
    return x if isinstance(x, Mapping) else (x,)


def matched(
    argument: str,
    side: str,
    values: list[Any],
    groups: tuple[ColumnGroup, ...],
    wanted: dict[str, Any],
) -> dict[str, Given]:
    """Pairs by name where all the names agree, and otherwise by position."""
    is_keyed = bool(groups[0].key) or (len(values) == 1 and isinstance(values[0], dict))
    if is_keyed and not groups[0].key:
        given = [(key, Given(value, (key,))) for key, value in values[0].items()]
    else:
        given = [
            (group.key or group.names[0], Given(value, group.names))
            for group, value in zip(groups, values, strict=True)
        ]
    names = [name for name, _ in given]
    if sorted(names) != sorted(wanted):
        has_order = not (is_keyed or (isinstance(wanted, _ByKey) and len(wanted) > 1))
        if len(names) != len(wanted) or not has_order:
            raise DataError(
                f"The model has the {side} {list(wanted)}, and was given {names}. Give one for "
                f"each, under its name: {argument}={{{next(iter(wanted))!r}: column, ...}}. A "
                "list in place of a column stacks its columns."
            )
        names = list(wanted)
    return {name: found for name, (_, found) in zip(names, given, strict=True)}

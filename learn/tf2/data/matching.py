"""Pairs the columns of a call with a model's inputs or outputs, by name or by position."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from learn.data.columns import ColumnGroup
from learn.errors import DataError


class ColumnValues(NamedTuple):
    """A batch's values for one input or output, and the columns that they came from."""

    value: Any
    columns: tuple[str, ...]

    @property
    def quoted_names(self) -> str:
        """The columns' names, for an error message."""
        return ", ".join(map(repr, self.columns))


class _Unordered(dict[str, Any]):
    """Inputs or outputs that the model keeps in a dict, and that cannot be matched by position."""


def by_name(tensors: Any, names: list[str] | None) -> dict[str, Any]:
    """Returns a model's nested inputs or outputs as a flat dict, in the order of `tf.nest`.

    It takes the first set of names that are all distinct: a dict's keys, `names`, the tensors' own
    names, or their positions.
    """
    flat = tf.nest.flatten(tensors)
    if isinstance(tensors, Mapping) and len(tensors) == len(flat):
        names = sorted(tensors)
    elif not names or len(set(names)) != len(flat):
        names = [getattr(t, "name", None) or str(n) for n, t in enumerate(flat)]
        names = names if len(set(names)) == len(flat) else list(map(str, range(len(flat))))
    return (_Unordered if isinstance(tensors, Mapping) else dict)(zip(names, flat, strict=True))


def nest_values(values: list[Any], groups: tuple[ColumnGroup, ...]) -> Any:
    """Returns a dict, a tuple or one array, for a model that declares no inputs or outputs."""
    if groups[0].key:
        return {group.key: value for group, value in zip(groups, values, strict=True)}
    return values[0] if len(values) == 1 else tuple(values)


def without_labels(x: Any) -> Any:
    """Returns a step's data for these features. As in Keras, a dict goes to the step as it is."""
    return x if isinstance(x, Mapping) else (x,)


def match_columns(
    argument: str,
    side: str,
    values: list[Any],
    groups: tuple[ColumnGroup, ...],
    targets: dict[str, Any],
) -> dict[str, ColumnValues]:
    """Returns the values for each target: by name if all names agree, and otherwise by position.

    Args:
        argument: "feature_cols" or "label_cols", for the error message.
        side: "inputs" or "outputs", for the error message.
        targets: The model's inputs or outputs, from `by_name`.
    """
    has_keys = bool(groups[0].key) or (len(values) == 1 and isinstance(values[0], dict))
    if has_keys and not groups[0].key:
        pairs = [(key, ColumnValues(value, (key,))) for key, value in values[0].items()]
    else:
        pairs = [
            (group.key or group.names[0], ColumnValues(value, group.names))
            for group, value in zip(groups, values, strict=True)
        ]
    names = [name for name, _ in pairs]
    if sorted(names) != sorted(targets):
        has_order = not (has_keys or (isinstance(targets, _Unordered) and len(targets) > 1))
        # An id from a preprocessor must not pass by the input of its name and go to another.
        is_misplaced = groups[0].is_encoded and any(
            name in targets and name != target for name, target in zip(names, targets, strict=False)
        )
        if len(names) != len(targets) or not has_order or is_misplaced:
            remedy = (
                "The preprocessor makes those, so give the model's inputs these names."
                if groups[0].is_encoded
                else f"Give a column for each of them by name, as in {argument}="
                f"{{{next(iter(targets))!r}: column, ...}}. A list in place of a column stacks "
                "its columns."
            )
            raise DataError(
                f"The model has the {side} {list(targets)}, but was given {names}. {remedy}"
            )
        names = list(targets)
    return {name: source for name, (_, source) in zip(names, pairs, strict=True)}

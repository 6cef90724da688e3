"""Turns a classifier's outputs into probabilities or classes, for `predict(output=...)`.

Each framework's `prediction.score_rules` reads the model's loss, and describes every output with a
`ScoreRule`. The rules are plain data, so an exported model applies them without its framework.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from learn.errors import ArgumentError, DataError
from learn.prediction.outputs import Array, Output, Ragged, RowShape, map_arrays

OUTPUT_KINDS = ("probability", "class")
_ROUNDING = 1e-3  # how far outside [0, 1] a probability may be
_REMEDY = "Leave out output= to get the model's own output, and convert that yourself."


@dataclass(frozen=True, kw_only=True)
class ScoreRule:
    """What one output of a model means, according to its loss. All fields are JSON's types."""

    name: str = ""  # the model's name for the output
    # "logits" or "probabilities". Other outputs are never converted: "values" if they have a loss,
    # and "unused" if they have none.
    scores: str
    exclusive: bool = False  # whether a row has one of several classes, or each score stands alone
    # The axis of the classes, counting the batch axis, unless that axis varies in length.
    axis: int | None = -1
    # The classes' names, for each label column that a preprocessor has numbered.
    classes: Sequence[Sequence[str]] = ()

    @property
    def is_classifier(self) -> bool:
        return self.scores in ("logits", "probabilities")


@dataclass(frozen=True)
class Conversion:
    """The `output=` of one call, with a rule for each output. Dict outputs count in key order."""

    kind: str | None = None
    rules: Sequence[ScoreRule] = ()

    def __call__(self, output: Output) -> Output:
        if self.kind is None:
            return output
        output = map_arrays(lambda array: array[:], output)  # Each array is now its own object.
        arrays = list(_in_key_order(output))
        if len(arrays) != len(self.rules):
            if not len(arrays[0]):  # With no rows, the outputs' number is only a guess.
                return output
            raise ArgumentError(
                f"output={self.kind!r} cannot tell what each of the model's {len(arrays)} outputs "
                f"means, because its loss describes {len(self.rules)}. {_REMEDY} For a torch "
                "model, you can also pick the scores in MainCallback.on_pred_forward."
            )
        rules = {id(array): rule for array, rule in zip(arrays, self.rules, strict=True)}
        return map_arrays(lambda array: self._convert(array, rules[id(array)]), output)

    def _convert(self, array: Array, rule: ScoreRule) -> Array:
        if not rule.is_classifier:
            return array
        if array.dtype.kind != "f":
            raise ArgumentError(
                f"output={self.kind!r} needs scores, and the model returns {array.dtype}. {_REMEDY}"
            )
        axis = _class_axis(array, rule) if rule.exclusive else None
        convert = _classes if self.kind == "class" else _probabilities
        if isinstance(array, np.ndarray):
            return convert(array, rule, axis)
        # An empty batch shows which axes and which dtype the rows get. Length 2 marks no axis as 1.
        sizes = [2 if size is None else size for size in array.row_shape]
        empty = convert(np.empty((0, *sizes), array.dtype), rule, axis)
        shape = list(array.row_shape)
        if empty.ndim < array.ndim:
            del shape[-1 if axis is None else axis - 1]
        keeps_last_axis = axis is None and empty.ndim == array.ndim
        rows = (convert(row[None], rule, axis)[0] for row in array.rows)
        if keeps_last_axis:  # A row of one token must not lose its axis.
            rows = (np.reshape(new, old.shape) for new, old in zip(rows, array.rows, strict=True))
        return Ragged.of(rows, tuple(shape), empty.dtype)


def unknown_loss_error(loss: str | None, stock_losses: str) -> ArgumentError:
    """Returns the error for a model whose loss does not say that its outputs are class scores."""
    cause = "this model has no loss" if loss is None else f"{loss} is not a known classifier's loss"
    return ArgumentError(
        f"output='probability' and output='class' work from the model's loss, and {cause}. For a "
        f"classifier, use {stock_losses}. Otherwise leave out output=, to get the raw output."
    )


def sigmoid(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # NaN stays NaN.
        return np.exp(-np.logaddexp(0, -logits))


def softmax(logits: np.ndarray, axis: int = 1) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=axis, keepdims=True))
    return powers / powers.sum(axis=axis, keepdims=True)


def _probabilities(scores: np.ndarray, rule: ScoreRule, axis: int | None) -> np.ndarray:
    # In float32, all large logits would become exactly 1, and could no longer be ranked.
    scores = scores.astype(np.float64)
    if axis is None:
        scores = _without_last_unit_axis(scores)
    if rule.scores == "probabilities":
        if (outside := scores[(scores < -_ROUNDING) | (scores > 1 + _ROUNDING)]).size:
            raise DataError(
                f"The model's loss takes probabilities, but the model returned {outside[0]:.3g}. "
                "End the model with a sigmoid or a softmax, or use a loss that takes logits."
            )
        return scores
    return sigmoid(scores) if axis is None else softmax(scores, axis)


def _classes(scores: np.ndarray, rule: ScoreRule, axis: int | None) -> np.ndarray:
    if np.isnan(scores).any():
        raise DataError(
            "The model returned NaN for some rows, so they have no class. Remove NaN from their "
            "features, or use output='probability' to find those rows."
        )
    if axis is None:
        threshold = 0 if rule.scores == "logits" else 0.5
        numbers = (_without_last_unit_axis(scores) > threshold).astype(np.int64)
    else:
        numbers = scores.argmax(axis)
    if not rule.classes:
        return numbers
    count = 2 if axis is None else scores.shape[axis]
    if len(scores) and (other := {len(names) for names in rule.classes} - {count}):
        raise DataError(
            f"The model's output distinguishes {count} classes, and the labels had {other.pop()}. "
            "Size its last layer with config['num_classes'], or use output='probability'."
        )
    if len(rule.classes) > 1 and numbers.shape[1:] == (len(rule.classes),):
        return np.array(rule.classes, object)[np.arange(len(rule.classes)), numbers]
    return np.array(rule.classes[0], object)[numbers]


def _without_last_unit_axis(scores: np.ndarray) -> np.ndarray:
    return scores[..., 0] if scores.ndim > 1 and scores.shape[-1] == 1 else scores


def _class_axis(array: Array, rule: ScoreRule) -> int | None:
    """Returns the axis that has a score for each class. One of variable length never has."""
    shape = array.shape[1:]
    if not shape and not len(array):
        return None
    preferred = None if rule.axis is None else rule.axis % array.ndim
    # As for the metrics, it may also be the first or the last axis of a row.
    candidates = {1, len(shape), preferred or 1}
    axes = [axis for axis in candidates if shape and shape[axis - 1] not in (None, 1)]
    if preferred in axes:
        return preferred
    if len(axes) != 1:
        raise ArgumentError(
            f"A row of the model's output has the shape {shape}, and its loss does not show which "
            f"axis holds a score for each class. {_REMEDY}"
        )
    return axes[0]


def with_class_axis(rule: ScoreRule, shape: RowShape, label_shape: RowShape) -> ScoreRule:
    """Takes the axis of the classes to be the only one that the labels lack, as the metrics do."""
    without = {1: shape[1:], -1: shape[:-1]}
    axes = [axis for axis, rest in without.items() if _same_axes(rest, label_shape)]
    return replace(rule, axis=axes[0]) if len(axes) == 1 else rule


def _same_axes(first: RowShape, second: RowShape) -> bool:
    first, second = (tuple(size for size in shape if size != 1) for shape in (first, second))
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a == b or None in (a, b) for a, b in pairs)


def with_class_names(
    rules: Sequence[ScoreRule], label_cols: Any, classes: Mapping[str, Sequence[str]]
) -> list[ScoreRule]:
    """Gives each output's rule the names of its classes, if its labels were text.

    Args:
        label_cols: The fit's argument. Its entries go to the outputs by name, or else in order.
        classes: The classes' names, by label column.
    """
    entries = list(label_cols.values() if isinstance(label_cols, Mapping) else label_cols or [])
    columns = [[entry] if isinstance(entry, str) else entry for entry in entries]
    keys = list(label_cols) if isinstance(label_cols, Mapping) else [names[0] for names in columns]
    outputs = [rule.name for rule in rules]
    if len(rules) == 1:
        keys, columns = outputs, [[name for names in columns for name in names]]
    elif not set(keys) <= set(outputs):
        with_loss = [rule.name for rule in rules if rule.scores != "unused"]
        keys = outputs if len(keys) == len(rules) else with_loss
    names_by_output = {
        key: [list(classes[name]) for name in names]
        for key, names in zip(keys, columns, strict=False)
        if all(name in classes for name in names)
    }
    return [replace(rule, classes=names_by_output.get(rule.name, ())) for rule in rules]


def _in_key_order(output: Output) -> Iterator[Array]:
    if isinstance(output, dict | list):
        for member in [output[k] for k in sorted(output)] if isinstance(output, dict) else output:
            yield from _in_key_order(member)
    else:
        yield output

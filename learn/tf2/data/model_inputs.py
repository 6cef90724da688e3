"""Turns a batch's columns into the (x, y, sample_weight) that a Keras model takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from learn.data import whole_numbers
from learn.data.columns import Batch, ColumnGroup, InputSignature
from learn.data.decoded_rows import stacked
from learn.errors import ArgumentError, DataError
from learn.tf2.adapters.library import (
    is_keras_2,
    is_stock_loss,
    keras_of,
    loss_name,
    overrides,
    weights_of,
)
from learn.tf2.data import matching, ragged
from learn.tf2.data.matching import Given
from learn.tf2.steps import Steps

_STEP_METHODS = ("train_step", "test_step", "compute_loss")
_LOSSES_OF_CLASS_NUMBERS = ("sparse", "ctc", "circle")


class Feeder:
    def __init__(self, model: Any, steps: Steps) -> None:
        self._model, self._steps = model, steps
        self._is_sequential = isinstance(model, keras_of(model).Sequential)
        self._has_stock_steps = not overrides(model, *_STEP_METHODS)
        self._inputs, self._outputs = _declared(model, "input"), _declared(model, "output")
        floats = [_dtype(w) for w in weights_of(model) if _dtype(w).is_floating]
        is_double = tf.float64 in (floats[:1] or [tf.as_dtype(model.dtype or "float32")])
        inputs = [] if self._inputs is None else tf.nest.flatten(self._inputs)
        halves = [t.name for t in map(_dtype, inputs) if t in (tf.float16, tf.bfloat16)]
        self.input_signature = InputSignature(
            narrowed_to=min(halves, key=whole_numbers.exact_limit, default=None),
            one_input=self._is_one(self._inputs),
            one_label=self._is_one(self._outputs) and self._has_stock_steps,
            takes_text=True,
            takes_ragged=any(map(ragged.ragged_rank, inputs)),
            floats="float64" if is_double else "float32",
        )

    def _is_one(self, declared: Any) -> bool:
        return self._is_sequential if declared is None else len(tf.nest.flatten(declared)) == 1

    def features(self, batch: Batch) -> Any:
        if self._inputs is None:
            x = matching.as_given(batch.features, batch.feature_groups)
            if self._is_sequential and not tf.nest.is_nested(x) and x.dtype.kind == "f":
                x = x.reshape(len(x), *(x.shape[1:] or [1]))
            elif self._is_sequential and not tf.nest.is_nested(x) and not is_keras_2(self._model):
                # Keras 3 gives such a model an input of the type that its first layer computes in.
                kind = tf.as_dtype(self._model.layers[0].compute_dtype)
                _check_not_rounded(Given(x, batch.feature_groups[0].names), "input", kind)
            return tf.nest.map_structure(tf.convert_to_tensor, x)
        inputs = matching.named(self._inputs, getattr(self._model, "input_names", None))
        given = matching.matched(
            "feature_cols", "inputs", batch.features, batch.feature_groups, inputs
        )
        fitted = [_fitted_input(given[name], name, inputs[name], batch.widths) for name in inputs]
        return tf.nest.pack_sequence_as(self._inputs, fitted)

    def data(self, batch: Batch) -> Any:
        x = self.features(batch)
        if not batch.labels:
            if batch.weight is not None:
                raise ArgumentError("weight_col needs label_cols: Keras weights only their losses.")
            if self._has_stock_steps and _has_stock_loss(self._model):
                raise ArgumentError(
                    "The model's loss needs labels, and the data has none. Pass label_cols=, or "
                    "give the data as (x, y) or {'x': x, 'y': y}."
                )
            return matching.without_labels(x)
        outputs = self._outputs_for(x)
        y = self._labels(batch, outputs)
        if batch.weight is None:
            return x, y
        return x, y, _fitted_weights(tf.convert_to_tensor(batch.weight), outputs)

    def with_class_weights(self, data: Any, class_weight: Mapping[int, float]) -> tuple[Any, ...]:
        """A class that is not named has the weight 1, as in Keras 3."""
        x, y, weights = keras_of(self._model).utils.unpack_x_y_sample_weight(data)
        labels = [np.asarray(label) for label in tf.nest.flatten(y) if label is not None]
        if len(labels) != 1:
            raise ArgumentError(
                "class_weight needs a model with one output and one label. Use weight_col."
            )
        [classes] = labels
        outputs = self._outputs_for(x)
        if classes.ndim > 1 and classes.shape[-1] == 1:
            classes = classes[..., 0]
        elif classes.ndim > 1 and (outputs is None or classes.ndim == _rank(outputs)):  # one-hot
            classes = classes.argmax(-1)
        found = np.ones(classes.shape, self.input_signature.floats)
        for number, weight in class_weight.items():
            found[np.rint(classes) == number] = weight
        for given in tf.nest.flatten(weights) if weights is not None else ():
            found *= np.reshape(given, (len(found), -1) if found.ndim > 1 else -1)
        return x, y, tf.convert_to_tensor(found)

    def _outputs_for(self, x: Any) -> Any:
        """None where a custom step is all that there is to go by."""
        if self._outputs is not None:
            return self._outputs
        if self._has_stock_steps or self._is_sequential:
            return self._steps.outputs_for(x)
        return None

    def _labels(self, batch: Batch, outputs: Any) -> Any:
        values, groups = batch.labels, batch.label_groups
        if outputs is None:
            return _labels_as_given(values, groups)
        named = matching.named(outputs, getattr(self._model, "output_names", None))
        losses = _losses_by_name(self._model, list(named))
        scored = {name: output for name, output in named.items() if losses[name] is not None}
        wanted = named if len(values) == len(named) or not scored else scored
        if not self._has_stock_steps and len(values) != len(wanted):
            return _labels_as_given(values, groups)
        if len(wanted) == 1 < len(values) and not groups[0].key:  # the model declared no outputs
            names, floats = (
                [", ".join(group.names) for group in groups],
                self.input_signature.floats,
            )
            values = [
                stacked(names, dict(zip(names, values, strict=True)), np.dtype(floats), floats)
            ]
            groups = (ColumnGroup(sum((group.names for group in groups), ()), "stacked"),)
        given = matching.matched("label_cols", "outputs", values, groups, wanted)
        fitted = {
            name: self._fitted_label(given[name], named[name], losses[name], batch.widths)
            for name in given
        }
        # Keras wants a label for an output with no loss too, and never reads it.
        labels = [fitted.get(name, next(iter(fitted.values()))) for name in named]
        return tf.nest.pack_sequence_as(outputs, labels)

    def _fitted_label(
        self, given: Given, output: Any, loss: Any, widths: Mapping[str, int]
    ) -> tf.Tensor:
        label, shown, shape = given.value, given.shown, tuple(output.shape)
        is_checked = self._has_stock_steps and is_stock_loss(loss)
        if rank := ragged.ragged_rank(output):
            if (found := ragged.flattened(label, output)) is None:
                raise DataError(
                    f"The label {shown} does not have the nesting of the model's ragged output, "
                    f"{_shown(shape)}. Give it a label for each item of a row."
                )
            flat = tf.TensorSpec([None, *shape[rank + 1 :]])
            values = self._fitted_label(Given(found[0], given.columns), flat, loss, widths)
            return ragged.from_lengths(values, found[1], output)
        _check_not_ragged(given, "output")
        if label.dtype == object:
            if is_checked:
                raise DataError(
                    f"The label {shown} holds text, where the loss needs numbers. Index it first "
                    "(StringIndexer), or convert it with transform=."
                )
            return tf.convert_to_tensor(label)
        name = loss_name(loss)
        if any(part in name.lower() for part in _LOSSES_OF_CLASS_NUMBERS):
            return tf.convert_to_tensor(label.astype(np.int64) if label.dtype == bool else label)
        if (reshaped := _arranged(given, shape, widths)) is not None:
            return tf.convert_to_tensor(reshaped.astype(self.input_signature.floats, copy=False))
        if is_checked:
            hint = " For class numbers, use a sparse categorical loss." if label.ndim == 1 else ""
            raise DataError(
                f"The label {shown} has the shape {_shown(label.shape)}, and the loss {name} "
                f"needs that of the model's output, {_shown(shape)}.{hint}"
            )
        return tf.convert_to_tensor(label)


def _declared(model: Any, side: str) -> Any:
    """A functional or Sequential model's own inputs or outputs, nested as it has them."""
    flat = getattr(model, f"{side}s", None)
    if not flat:
        return None
    return flat[0] if isinstance(model, keras_of(model).Sequential) else getattr(model, side)


def _labels_as_given(values: list[Any], groups: tuple[ColumnGroup, ...]) -> Any:
    for value, group in zip(values, groups, strict=True):
        _check_not_ragged(Given(value, group.names), "output")
    return tf.nest.map_structure(tf.convert_to_tensor, matching.as_given(values, groups))


def _fitted_input(given: Given, name: str, declared: Any, widths: Mapping[str, int]) -> tf.Tensor:
    value, shown = given.value, given.shown
    fitted, lengths = None, []
    if not isinstance(value, dict) and not ragged.ragged_rank(declared):
        _check_not_ragged(given, f"input {name!r}")
        fitted = _arranged(given, tuple(declared.shape), widths)
    elif not isinstance(value, dict) and (flat := ragged.flattened(value, declared)):
        given, lengths = Given(flat[0], given.columns), flat[1]
        if not ragged.is_ragged(given.value):
            fitted = _reshaped(given.value, (None, *declared.shape[len(lengths) + 1 :]))
    if fitted is None:
        found = "a map's" if isinstance(value, dict) else _shown(ragged.shape_of(value))
        raise DataError(
            f"The model's input {name!r} takes the shape {_shown(declared.shape)}, and was given "
            f"{found} from {shown}. Change the columns or the input's shape."
        )
    kind = _dtype(declared)
    if (fitted.dtype == object) != (kind == tf.string):
        found = "text" if fitted.dtype == object else "numbers"
        raise DataError(
            f"The model's input {name!r} takes {kind.name}, and was given {found} from {shown}. "
            "Text needs an input with dtype='string' and a lookup or text layer, or transform=."
        )
    if kind.is_integer and fitted.dtype.kind == "i":
        limits = np.iinfo(kind.as_numpy_dtype)
        if fitted.size and not limits.min <= fitted.min() <= fitted.max() <= limits.max:
            raise DataError(
                f"The model's input {name!r} takes {kind.name}, which cannot hold the values of "
                f"{shown}. Give the input dtype='int64'."
            )
    _check_not_rounded(given, f"input {name!r}", kind)
    values = tf.convert_to_tensor(fitted.astype(kind.as_numpy_dtype, copy=False), kind)
    return ragged.from_lengths(values, lengths, declared)


def _check_not_ragged(given: Given, target: str) -> None:
    """The driver lets any ragged column through once the model has one ragged input."""
    if ragged.is_ragged(given.value):
        raise DataError(
            f"Column {given.shown} has rows of different lengths, and the model's {target} is not "
            "ragged. Give them one length first, or pad them in transform=."
        )


def _check_not_rounded(given: Given, target: str, kind: tf.DType) -> None:
    values, cause = given.value, f"The model's {target} takes {kind.name}"
    if kind.is_floating:
        remedy = "declare it with keras.Input(..., dtype='int64')"
        whole_numbers.check_exact(given.shown, values, kind.name, cause, remedy)
    elif kind.is_integer and values.dtype.kind == "f":
        limit = whole_numbers.exact_limit(values.dtype.name)
        if np.abs(values).max(initial=0) >= limit:
            raise DataError(
                f"{cause}, and the values of {given.shown} reach it as {values.dtype}, which "
                f"rounds whole numbers beyond {limit:,}. Give it one column of type long, or of "
                "arrays of long."
            )


def _fitted_weights(weights: tf.Tensor, outputs: Any) -> Any:
    """With an axis for each of the loss's, or a row's weight would go to a step of a sequence."""
    if outputs is None or all(len(output.shape) <= 2 for output in tf.nest.flatten(outputs)):
        return weights
    return tf.nest.map_structure(
        lambda output: tf.reshape(weights, [-1] + [1] * (len(output.shape) - 2)), outputs
    )


def _arranged(
    given: Given, shape: tuple[int | None, ...], widths: Mapping[str, int]
) -> np.ndarray | None:
    """Returns the array in this shape, or None if it does not fit.

    Stacked columns of one length that do not fit side by side each become a channel.
    """
    array, channels = given.value, len(given.columns)
    if (fitted := _reshaped(array, shape)) is not None or channels < 2:
        return fitted
    if len(shape) != 3 or len({widths[name] for name in given.columns}) > 1:
        return None
    # (rows, channels * steps) -> (rows, channels, steps) -> (rows, steps, channels)
    return _reshaped(array.reshape(len(array), channels, -1).transpose(0, 2, 1), shape)


def _reshaped(array: np.ndarray, shape: tuple[int | None, ...]) -> np.ndarray | None:
    """The array, with a last axis of 1 added or dropped if that makes it fit."""
    if array.ndim == len(shape) - 1:
        array = array[..., None]
    elif array.ndim == len(shape) + 1 and array.shape[-1] == 1:
        array = array[..., 0]
    fits = array.ndim == len(shape) and all(
        wanted in (None, size) for wanted, size in zip(shape[1:], array.shape[1:], strict=True)
    )
    return array if fits else None


def _losses_by_name(model: Any, names: list[str]) -> dict[str, Any]:
    loss = getattr(model, "loss", None)
    if isinstance(loss, Mapping):
        return {name: loss.get(name) for name in names}
    if isinstance(loss, list | tuple) and len(loss) == len(names):
        return dict(zip(names, loss, strict=True))
    # Keras 3 has a method of that name until a loss is compiled.
    return dict.fromkeys(names, None if getattr(loss, "__self__", None) is model else loss)


def _has_stock_loss(model: Any) -> bool:
    losses = tf.nest.flatten(getattr(model, "loss", None))
    return any(is_stock_loss(x) and getattr(x, "__self__", None) is not model for x in losses)


def _rank(outputs: Any) -> int:
    return len(tf.nest.flatten(outputs)[0].shape)


def _dtype(tensor: Any) -> tf.DType:
    return tf.as_dtype(tensor.dtype)


def _shown(shape: Any) -> str:
    return f"({', '.join(['rows', *map(str, tuple(shape)[1:])])})"

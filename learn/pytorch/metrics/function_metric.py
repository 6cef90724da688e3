"""Calls a user's metric function with the predictions and labels of all rows.

The form in which the function takes them cannot be known beforehand, so several are tried: tensors
before NumPy arrays, and the labels as they are before labels that are reshaped or cast.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from learn.errors import ArgumentError, DataError
from learn.pytorch.data import tensors
from learn.pytorch.losses import labels
from learn.pytorch.metrics.kept_rows import JoinedRows, RowList, deep_copy, map_leaves
from learn.pytorch.seeding import seeded

Call = Callable[[Any, Any], Any]  # It takes (predictions, labels).

# The form is found on a sample, since a wrong one may broadcast to (rows, rows).
_SAMPLE_ROWS = 1024


def compute(name: str, function: Callable[..., Any], rows: JoinedRows) -> torch.Tensor:
    """Returns the function's value, which is the same on every worker."""
    takes_labels_first = _takes_labels_first(function)

    def call(output: Any, target: Any) -> Any:
        output, target = deep_copy((output, target))[0]  # The function may change them in place.
        with seeded(0):
            return function(target, output) if takes_labels_first else function(output, target)

    call.__name__ = name
    try:
        if rows.is_ragged:
            value = _on_ragged_rows(call, rows.output, rows.target)
        else:
            value, _ = _value_and_form(call, rows.output, rows.target)
    except Exception as error:
        if not rows.has_gaps:
            raise
        raise DataError(
            f"The metric {name!r} fails on all rows at once: {error!r}. It gets None in place of "
            "any output or label whose first axis is not the rows. Put the rows on the first "
            "axis, or use a torchmetrics.Metric, which gets each batch."
        ) from error
    try:
        return _as_float64(value)
    except (TypeError, ValueError, RuntimeError):
        raise ArgumentError(
            f"The metric {name!r} must return a number or an array of them, but returned a "
            f"{type(value).__name__}. Write a separate function for each value."
        ) from None


def _takes_labels_first(function: Callable[..., Any]) -> bool:
    """Recognizes scikit-learn's order of arguments by the name of the first parameter."""
    with suppress(ValueError):  # A function that is written in C may have no signature.
        first = next(iter(inspect.signature(function).parameters), None)
        return first in ("y_true", "labels_true")
    return False


def _value_and_form(call: Call, output: Any, target: Any) -> tuple[Any, Call]:
    """Returns the value, and a function that calls `call` in the same form again."""
    lengths = {leaf.shape[:1] for leaf in tensors.leaves([output, target])}
    adapted = None
    if len(lengths) == 1 and (rows := max(lengths)) > (_SAMPLE_ROWS,):
        stride = -(-rows[0] // _SAMPLE_ROWS)
        sample = _map_arrays(lambda leaf: leaf[::stride], [output, target])
        # A function may fail on a sample and work on all rows, so an error here is not reported.
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            adapted = _find_form(call, *sample)[1]
    if adapted is None:
        return _find_form(call, output, target)
    return adapted(output, target), adapted


def _find_form(call: Call, output: Any, target: Any) -> tuple[Any, Call]:
    """Does what `_value_and_form` does, by trying tensors and then NumPy arrays."""
    try:
        return _with_adapted_labels(call, output, target)
    except ArgumentError:
        raise
    except Exception as error:
        try:
            return _with_adapted_labels(_on_numpy(call), output, target)
        except ArgumentError:
            raise
        except Exception as second:
            error.add_note(f"With NumPy arrays in place of tensors, it raised {second!r}.")
            raise error from None


def _on_numpy(call: Call) -> Call:
    def converted(output: Any, target: Any) -> Any:
        return call(*_map_arrays(tensors.to_numpy, [output, target]))

    converted.__name__ = call.__name__
    return converted


def _with_adapted_labels(call: Call, output: Any, target: Any) -> tuple[Any, Call]:
    adapter, detector = labels.LabelAdapter(call), _NumPyDetector()
    with detector:
        value, [given] = adapter([output], [target])

    def adapted(output: Any, target: Any) -> Any:
        return adapter([output], [target])[0]

    if not (detector.found_conversion and torch.is_tensor(output) and torch.is_tensor(given)):
        return value, adapted
    if (reshape := _numpy_label_shape(call, output, given)) is None:
        return value, adapted
    return call(output, reshape(output, given)), lambda o, t: adapted(o, reshape(o, t))


def _numpy_label_shape(call: Call, output: torch.Tensor, target: torch.Tensor) -> Call | None:
    """Returns how to reshape the labels so that NumPy does not broadcast them, if that is needed.

    NumPy's arithmetic cannot be watched as torch's can. But a function that broadcasts also takes
    fewer labels than predictions, where one that pairs them raises.
    """
    reshape: Call
    if output.shape != target.shape and labels.same_squeezed_shape(output, target):
        reshape = lambda output, target: target.reshape(output.shape)  # noqa: E731
    elif target.shape[1:] == (1,):
        reshape = lambda output, target: target[:, 0]  # noqa: E731
    else:
        return None
    forms = target, reshape(output, target)
    as_given, reshaped = (_value_or_none(call, output, form) for form in forms)
    if len(target) < 2 or reshaped is None or as_given is None:
        return None
    longer = torch.cat([output, output[:1]])
    broadcasts = [_value_or_none(call, longer, form) is not None for form in forms]
    if broadcasts[0] != broadcasts[1]:
        return reshape if broadcasts[0] else None
    if not _are_close(as_given, reshaped):
        raise ArgumentError(
            f"The metric {call.__name__!r} gives one value for labels of the shape "
            f"{tuple(forms[0].shape)} and another for {tuple(forms[1].shape)}, so NumPy broadcasts "
            "them in one case. Give predictions and labels the same shape, for example with "
            "reshape(-1)."
        )
    return None


def _on_ragged_rows(call: Call, output: Any, target: Any) -> Any:
    """Calls the function with lists of rows, or with the rows' joined tokens if that fails."""
    try:
        return _on_lists(call, output, target)
    except Exception as error:
        failure = error
    # Joining tokens is safe only for a function that ignores where a row ends. Such a function
    # gives the same value for one long row as for a separate row for each token.
    with suppress(Exception):
        row_per_token, single_row = (
            _join_tokens([output, target], is_one_row) for is_one_row in (False, True)
        )
        value, adapted = _value_and_form(call, *row_per_token)
        if _are_close(_as_float64(value), _as_float64(adapted(*single_row))):
            return value
    raise DataError(
        f"The rows' lengths differ between batches, so the metric {call.__name__!r} was given "
        f"lists with a tensor for each row, and it fails on those: {failure!r}. Have it loop over "
        "the rows, or have transform= pad every batch to one length."
    ) from failure


def _on_lists(call: Call, output: Any, target: Any) -> Any:
    if isinstance(output, RowList) and isinstance(target, RowList):
        row, label = max(zip(output, target, strict=True), key=lambda pair: pair[0].shape)
        if row.shape != label.shape and labels.same_squeezed_shape(row, label):
            # The longest row shows whether its labels would broadcast.
            def on_one_row(row: Any, label: Any) -> Any:
                return call([row], [label])

            on_one_row.__name__ = call.__name__
            adapted = _find_form(on_one_row, row, label)[1]
            if _are_close(adapted(row, label), _value_or_none(on_one_row, row, label.view_as(row))):
                target = RowList(t.view_as(o) for o, t in zip(output, target, strict=True))
    try:
        return call(output, target)
    except Exception as error:
        try:
            return _on_numpy(call)(output, target)
        except Exception:
            raise error from None


def _join_tokens(nest: Any, is_one_row: bool) -> Any:
    """Joins the tokens of each RowList, either into one row or into a row for each token."""

    def joined(rows: Any) -> Any:
        if not isinstance(rows, RowList):
            return rows
        sizes = zip(*(row.shape for row in rows), strict=True)
        [axis] = [axis for axis, lengths in enumerate(sizes) if len(set(lengths)) > 1]
        row = torch.cat([torch.as_tensor(row) for row in rows], axis)[None]
        return row if is_one_row else row.transpose(0, axis + 1).contiguous()

    return map_leaves(joined, [nest], lambda parts: isinstance(parts[0], RowList))


def _map_arrays(function: Callable[[Any], Any], nest: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if hasattr(leaf, "shape") else leaf, [nest])


def _as_float64(value: Any) -> torch.Tensor:
    return torch.as_tensor(value, dtype=torch.float64)


def _value_or_none(call: Call, output: Any, target: Any) -> torch.Tensor | None:
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        return _as_float64(call(output, target))
    return None


def _are_close(first: Any, second: torch.Tensor | None) -> bool:
    if second is None or (first := _as_float64(first)).shape != second.shape:
        return False
    return torch.allclose(first, second, rtol=1e-4, atol=1e-7, equal_nan=True)


class _NumPyDetector(TorchFunctionMode):
    """Notices when a tensor is converted to a NumPy array."""

    found_conversion = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self.found_conversion |= getattr(func, "__name__", "") in ("numpy", "__array__")
        return func(*args, **(kwargs or {}))

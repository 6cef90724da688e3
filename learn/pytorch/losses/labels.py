"""Reshapes and casts labels for a loss or a metric, so that nothing broadcasts by accident."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from learn.errors import ArgumentError, DataError
from learn.pytorch.data import tensors

Conversion = Callable[
    [list[torch.Tensor], torch.Tensor], torch.Tensor
]  # It takes (outputs, label).
# A form has a conversion of the shape and a conversion of the dtype for each label.
Form = tuple[tuple[Conversion, Conversion], ...]

# With more labels than this, all get the same conversion, since all combinations take too long.
_MAX_LABELS_TRIED_SEPARATELY = 3
# A broadcast of more rows than this is stopped before it takes (rows, rows) of memory.
_MAX_BROADCAST_ROWS = 4096


def same_squeezed_shape(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Returns whether two tensors have the same shape, apart from axes of size 1."""
    return [n for n in first.shape if n != 1] == [n for n in second.shape if n != 1]


def reshape_like_output(output: torch.Tensor, target: torch.Tensor, reader: str) -> torch.Tensor:
    """Gives the labels the output's shape. `reader` names the loss or metric in the error."""
    if target.shape == output.shape:
        return target
    if not same_squeezed_shape(output, target):
        raise DataError(
            f"{reader} compares each output with one label, but the output has the shape "
            f"{tuple(output.shape)} and the labels {tuple(target.shape)}. Change the model's last "
            "layer or label_cols. For class numbers, use nn.CrossEntropyLoss."
        )
    return target.reshape(output.shape)


def as_class_numbers(target: torch.Tensor, reader: str) -> torch.Tensor:
    """Casts labels to int64 and raises if one is a fraction. Spark ML keeps classes as doubles."""
    if target.is_floating_point() and not torch.equal(target, target.round()):
        example = target[target != target.round()][0].item()
        raise DataError(
            f"{reader} needs class numbers as labels, but one of them is {example}. Convert the "
            "labels to whole numbers that count from 0."
        )
    return target.long()


class LabelAdapter:
    """Calls the user's `function(*outputs, *labels)` with the labels in a form that works for it.

    The right form cannot be known beforehand, since one function squeezes the output and another
    does not. The first call is therefore watched, and repeated with the labels in another form if
    it raises or broadcasts. A function that broadcasts in every form is refused.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._form: Form | None = None

    def __call__(self, outputs: Sequence[Any], labels: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        """Returns the function's result, and the labels as it received them."""
        label_tensors = [leaf for leaf in tensors.leaves(labels) if torch.is_tensor(leaf)]
        output_tensors = [leaf for leaf in tensors.leaves(outputs) if torch.is_tensor(leaf)]
        # A single row cannot show a broadcast, and squeeze() removes its batch axis. The form that
        # works for it is therefore not remembered.
        is_typical = bool(label_tensors) and label_tensors[0].shape[:1] > (1,)
        if self._form is not None and is_typical:
            labels = _convert_labels(self._form, output_tensors, labels)
            return self._function(*outputs, *labels), labels

        tried, errors, broadcasts = set(), [], False
        for form in itertools.chain([self._form] if self._form else [], _forms(len(label_tensors))):
            converted = _convert_labels(form, output_tensors, labels)
            if (description := tensors.describe(converted)) in tried:
                continue
            tried.add(description)
            detector = _BroadcastDetector(output_tensors, converted)
            try:
                with warnings.catch_warnings(), detector:
                    warnings.filterwarnings("ignore", "Using a target size")
                    result = self._function(*outputs, *converted)
            except Exception as error:
                errors.append(error)
                broadcasts |= isinstance(error, _LargeBroadcastError)
                continue
            if not detector.found_broadcast:
                self._form = form if is_typical else self._form
                return result, converted
            broadcasts = True
        if not broadcasts:
            raise errors[0]
        name = getattr(self._function, "__name__", type(self._function).__name__)
        raise ArgumentError(
            f"{name} combines tensors of shapes such as (rows,) and (rows, 1), which broadcast to "
            "(rows, rows), whatever shape the labels are given. Give both the same shape, for "
            "example with reshape(-1). To compare all pairs of rows on purpose, write "
            "a[:, None] and b[None, :]."
        )


def _forms(count: int) -> Iterator[Form]:
    """Yields the forms to try: the labels as they are, then other shapes, then other dtypes."""

    def choices(conversions: tuple[Conversion, ...]) -> list[tuple[Conversion, ...]]:
        if count > _MAX_LABELS_TRIED_SEPARATELY:
            return [(conversion,) * count for conversion in conversions]
        return list(itertools.product(conversions, repeat=count))

    for casts in choices((_unchanged, _to_output_dtype, _to_long_if_whole)):
        for shapes in choices((_unchanged, _to_output_shape, _squeeze_last_axis)):
            yield tuple(zip(shapes, casts, strict=True))


def _convert_labels(
    form: Form, outputs: list[torch.Tensor], labels: Sequence[Any]
) -> Sequence[Any]:
    conversions = iter(form)

    def converted(label: Any) -> Any:
        if not torch.is_tensor(label):
            return label
        shape, cast = next(conversions, (_unchanged, _unchanged))
        return cast(outputs, shape(outputs, label))

    return tensors.map_tensors(converted, labels)


def _unchanged(outputs: list[torch.Tensor], label: torch.Tensor) -> torch.Tensor:
    return label


def _to_output_shape(outputs: list[torch.Tensor], label: torch.Tensor) -> torch.Tensor:
    alike = (o for o in outputs if o.shape != label.shape and same_squeezed_shape(o, label))
    return label.reshape(next(alike, label).shape)


def _squeeze_last_axis(outputs: list[torch.Tensor], label: torch.Tensor) -> torch.Tensor:
    return label.squeeze(-1) if label.ndim > 1 else label


def _to_output_dtype(outputs: list[torch.Tensor], label: torch.Tensor) -> torch.Tensor:
    return label.to(next((o for o in outputs if o.is_floating_point()), label).dtype)


def _to_long_if_whole(outputs: list[torch.Tensor], label: torch.Tensor) -> torch.Tensor:
    return label.long() if torch.equal(label, label.long().to(label.dtype)) else label


# Functions with these words in their names do not broadcast tensors of different ranks.
_NOT_ELEMENTWISE = (
    *("index", "item", "gather", "view", "reshape", "expand", "type", "stack", "cat"),
    *("scatter", "repeat", "embedding", "matmul", "einsum", "tensordot"),
)


class _LargeBroadcastError(Exception):
    """Aborts a watched call, so that the next form of the labels is tried."""


class _BroadcastDetector(TorchFunctionMode):
    """Notices when an operation combines two tensors whose shapes broadcast to (rows, rows).

    It allows two tensors that come from the same source, such as only the labels or only the
    outputs, because ranking losses compare all pairs on purpose.
    """

    def __init__(self, outputs: list[torch.Tensor], labels: Sequence[Any]) -> None:
        super().__init__()
        # For each id, this has the tensor, which keeps the id taken, and what it was computed from.
        self._sources = {id(leaf): (leaf, {"outputs"}) for leaf in outputs}
        self._sources |= {id(leaf): (leaf, {"labels"}) for leaf in tensors.leaves(labels)}
        self.found_broadcast = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        operands = tensors.leaves([args, kwargs or {}])
        tracked = [self._sources[id(leaf)] for leaf in operands if id(leaf) in self._sources]
        name = getattr(func, "__name__", "")
        if name != "to" and not any(word in name for word in _NOT_ELEMENTWISE):
            pairs = itertools.combinations(tracked, 2)
            rows = [len(a[0]) for a, b in pairs if a[1] != b[1] and _would_broadcast(a[0], b[0])]
            self.found_broadcast |= bool(rows)
            if max(rows, default=0) > _MAX_BROADCAST_ROWS:
                raise _LargeBroadcastError
        result = func(*args, **(kwargs or {}))
        if tracked:
            # In a call such as label.view_as(output), the values come only from the first operand.
            used = tracked[:1] if name == "to" or name.endswith("_as") else tracked
            sources = {source for _, own in used for source in own}
            self._sources |= {id(leaf): (leaf, sources) for leaf in tensors.leaves(result)}
        return result


def _would_broadcast(first: Any, second: Any) -> bool:
    has_rows = first.shape[:1] == second.shape[:1] > (1,)
    return has_rows and first.ndim != second.ndim and same_squeezed_shape(first, second)

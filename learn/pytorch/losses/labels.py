"""Shapes and types labels to suit what reads them, so that nothing broadcasts by accident."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from learn.errors import ArgumentError, DataError
from learn.pytorch.data import tensors

Change = Callable[[list[torch.Tensor], torch.Tensor], torch.Tensor]  # of (outputs, label)
Form = tuple[tuple[Change, Change], ...]  # a change of shape and one of type, for each label

# Beyond this many labels, trying each in each form would take too long, so all change alike.
_MOST_APART = 3
# A broadcast of more rows than this is stopped before it takes (rows, rows) of memory.
_MOST_BROADCAST_ROWS = 4096


def same_but_for_ones(first: torch.Tensor, second: torch.Tensor) -> bool:
    return [n for n in first.shape if n != 1] == [n for n in second.shape if n != 1]


def like_output(output: torch.Tensor, target: torch.Tensor, reader: str) -> torch.Tensor:
    """For readers that compare element with element."""
    if target.shape == output.shape:
        return target
    if not same_but_for_ones(output, target):
        raise DataError(
            f"{reader} compares each output with one label, but the output has the shape "
            f"{tuple(output.shape)} and the labels {tuple(target.shape)}. Change the model's last "
            "layer or label_cols; for class numbers, use nn.CrossEntropyLoss."
        )
    return target.reshape(output.shape)


def whole(target: torch.Tensor, reader: str) -> torch.Tensor:
    """Class numbers, which Spark ML keeps as doubles."""
    if target.is_floating_point() and not torch.equal(target, target.round()):
        example = target[target != target.round()][0].item()
        raise DataError(f"{reader} needs class numbers as labels, and one of them is {example}.")
    return target.long()


class LabelAdapter:
    """Calls the user's `function(*outputs, *labels)` with labels in the first form that suits it.

    What the function does with them cannot be known beforehand: one squeezes the output and the
    next does not. So a call is watched, and repeated in another form if it raises or broadcasts.
    A function that broadcasts in every form is refused.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._form: Form | None = None

    def __call__(self, outputs: Sequence[Any], labels: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        """The function's result, and the labels that it was given."""
        given = [leaf for leaf in tensors.leaves(labels) if torch.is_tensor(leaf)]
        made = [leaf for leaf in tensors.leaves(outputs) if torch.is_tensor(leaf)]
        # One row broadcasts to itself, and loses its axis to a squeeze(): it sets no precedent.
        is_typical = bool(given) and given[0].shape[:1] > (1,)
        if self._form is not None and is_typical:
            labels = _in_form(self._form, made, labels)
            return self._function(*outputs, *labels), labels

        tried, errors, broadcasts = set(), [], False
        for form in itertools.chain([self._form] if self._form else [], _forms(len(given))):
            changed = _in_form(form, made, labels)
            if (description := tensors.describe(changed)) in tried:
                continue
            tried.add(description)
            watch = _BroadcastWatch(made, changed)
            try:
                with warnings.catch_warnings(), watch:
                    warnings.filterwarnings("ignore", "Using a target size")
                    result = self._function(*outputs, *changed)
            except Exception as error:
                errors.append(error)
                broadcasts |= isinstance(error, _LargeBroadcastError)
                continue
            if not watch.saw_one:
                self._form = form if is_typical else self._form
                return result, changed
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
    """The labels as they are come first, and changes of shape before those of type."""

    def choices(changes: tuple[Change, ...]) -> list[tuple[Change, ...]]:
        if count > _MOST_APART:
            return [(change,) * count for change in changes]
        return list(itertools.product(changes, repeat=count))

    for casts in choices((_as_given, _typed_as_output, _as_class_numbers)):
        for shapes in choices((_as_given, _shaped_as_output, _without_last_axis)):
            yield tuple(zip(shapes, casts, strict=True))


def _in_form(form: Form, outputs: list[torch.Tensor], labels: Sequence[Any]) -> Sequence[Any]:
    changes = iter(form)

    def changed(label: Any) -> Any:
        if not torch.is_tensor(label):
            return label
        shape, cast = next(changes, (_as_given, _as_given))
        return cast(outputs, shape(outputs, label))

    return tensors.mapped(changed, labels)


def _as_given(outputs: list[torch.Tensor], label: torch.Tensor) -> torch.Tensor:
    return label


def _shaped_as_output(outputs: list[torch.Tensor], label: torch.Tensor) -> torch.Tensor:
    alike = (o for o in outputs if o.shape != label.shape and same_but_for_ones(o, label))
    return label.reshape(next(alike, label).shape)


def _without_last_axis(outputs: list[torch.Tensor], label: torch.Tensor) -> torch.Tensor:
    return label.squeeze(-1) if label.ndim > 1 else label


def _typed_as_output(outputs: list[torch.Tensor], label: torch.Tensor) -> torch.Tensor:
    return label.to(next((o for o in outputs if o.is_floating_point()), label).dtype)


def _as_class_numbers(outputs: list[torch.Tensor], label: torch.Tensor) -> torch.Tensor:
    return label.long() if torch.equal(label, label.long().to(label.dtype)) else label


# These pair the rows of tensors of different ranks properly.
_NOT_ELEMENTWISE = (
    *("index", "item", "gather", "view", "reshape", "expand", "type", "stack", "cat"),
    *("scatter", "repeat", "embedding", "matmul", "einsum", "tensordot"),
)


class _LargeBroadcastError(Exception):
    """Ends a watched call, so that the next form of the labels is tried."""


class _BroadcastWatch(TorchFunctionMode):
    """Notices when two tensors are combined whose shapes broadcast to (rows, rows).

    Two that are made from the same things, such as labels alone or outputs alone, are allowed,
    because ranking losses compare all pairs on purpose.
    """

    def __init__(self, outputs: list[torch.Tensor], labels: Sequence[Any]) -> None:
        super().__init__()
        # By id: the tensor, which is kept alive so that its id stays its own, and its sources.
        self._known = {id(leaf): (leaf, {"outputs"}) for leaf in outputs}
        self._known |= {id(leaf): (leaf, {"labels"}) for leaf in tensors.leaves(labels)}
        self.saw_one = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        operands = tensors.leaves([args, kwargs or {}])
        known = [self._known[id(leaf)] for leaf in operands if id(leaf) in self._known]
        name = getattr(func, "__name__", "")
        if name != "to" and not any(word in name for word in _NOT_ELEMENTWISE):
            pairs = itertools.combinations(known, 2)
            rows = [len(a[0]) for a, b in pairs if a[1] != b[1] and _are_out_of_line(a[0], b[0])]
            self.saw_one |= bool(rows)
            if max(rows, default=0) > _MOST_BROADCAST_ROWS:
                raise _LargeBroadcastError
        result = func(*args, **(kwargs or {}))
        if known:
            # Of such as label.view_as(output), only the first gives the values.
            used = known[:1] if name == "to" or name.endswith("_as") else known
            sources = {source for _, own in used for source in own}
            self._known |= {id(leaf): (leaf, sources) for leaf in tensors.leaves(result)}
        return result


def _are_out_of_line(first: Any, second: Any) -> bool:
    has_rows = first.shape[:1] == second.shape[:1] > (1,)
    return has_rows and first.ndim != second.ndim and same_but_for_ones(first, second)

"""The metrics that a search knows by name, as functions of all labels and all predictions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from learn.errors import ArgumentError, DataError

Formula = Callable[[np.ndarray, np.ndarray], Any]

# The least that is divided by, so that a label of 0 gives a large error and not NaN.
_TINY = 1e-10


def _relative(true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return (true - predicted) / np.where(np.abs(true) < _TINY, _TINY, true)


def _symmetric(true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return np.abs(true - predicted) / np.maximum(np.abs(true) + np.abs(predicted), _TINY)


def _msle(true: np.ndarray, predicted: np.ndarray) -> Any:
    return np.mean((np.log1p(true.clip(0)) - np.log1p(predicted.clip(0))) ** 2)


def _r2(true: np.ndarray, predicted: np.ndarray) -> Any:
    """The mean over the outputs. One whose labels are all alike scores 1 if it is right, else 0."""
    missed, spread = ((true - predicted) ** 2).sum(0), ((true - true.mean(0)) ** 2).sum(0)
    return np.mean(np.where(spread > 0, 1 - missed / np.where(spread > 0, spread, 1), missed == 0))


def _accuracy(true: np.ndarray, predicted: np.ndarray, cut: float | None = None) -> Any:
    """`cut` is the score above which a label is predicted, where the loss tells it."""
    if true.shape == predicted.shape[:-1] or true.shape == (*predicted.shape[:-1], 1):
        if predicted.ndim > 1 and predicted.shape[-1] > 1:
            return np.mean(predicted.argmax(-1) == true.reshape(predicted.shape[:-1]))
    elif true.shape != predicted.shape:
        raise _mismatch("accuracy", true, predicted)
    if true.ndim > 1 and true.shape[-1] > 1 and np.allclose(true.sum(-1), 1):  # one-hot
        return np.mean(predicted.argmax(-1) == true.argmax(-1))
    if cut is None and ((predicted < 0) | (predicted > 1)).any():
        raise DataError(
            "accuracy would cut the model's outputs at 0.5, but some lie outside [0, 1], so they "
            "may be logits. Compile the model with metrics=['accuracy'], or pass metric= a "
            "function of (y_true, y_pred)."
        )
    return np.mean((predicted > (0.5 if cut is None else cut)) == true)


FORMULAS: dict[str, Formula] = {
    "me": lambda t, p: np.mean(t - p),
    "mae": lambda t, p: np.mean(np.abs(t - p)),
    "mse": lambda t, p: np.mean((t - p) ** 2),
    "rmse": lambda t, p: np.sqrt(np.mean((t - p) ** 2)),
    "msle": _msle,
    "mpe": lambda t, p: 100 * np.mean(_relative(t, p)),
    "mape": lambda t, p: 100 * np.mean(np.abs(_relative(t, p))),
    "mspe": lambda t, p: 100 * np.mean(_relative(t, p) ** 2),
    "smape": lambda t, p: 100 * np.mean(_symmetric(t, p)),
    "mdape": lambda t, p: 100 * np.median(np.abs(_relative(t, p))),
    "smdape": lambda t, p: 100 * np.median(_symmetric(t, p)),
    "r2": _r2,
    "accuracy": _accuracy,
}
MAXIMISED = ("r2", "accuracy")


@dataclass(frozen=True)
class Scorer:
    metric: str | Callable[[Any, Any], Any]

    def __call__(self, batches: Sequence[tuple[Any, Any]], *, from_logits: bool = False) -> float:
        """`batches` has labels and predictions: arrays, or lists or dicts of them."""
        true, predicted = (_joined(side) for side in zip(*batches, strict=True))
        are_arrays = isinstance(true, np.ndarray) and isinstance(predicted, np.ndarray)
        if are_arrays and true.squeeze().shape == predicted.squeeze().shape:
            true = true.reshape(predicted.shape)  # or (n,) and (n, 1) would broadcast
        if callable(self.metric):
            return _number(self.metric(true, predicted))
        if not are_arrays:
            raise DataError(
                f"{self.metric} takes one output and one label. For a model with several, pass "
                "metric= a function of (y_true, y_pred) that picks them."
            )
        if self.metric == "accuracy" and from_logits:
            return float(_accuracy(true.astype(float), predicted.astype(float), cut=0))
        if self.metric != "accuracy" and true.shape != predicted.shape:
            raise _mismatch(self.metric, true, predicted)
        return float(FORMULAS[self.metric](true.astype(float), predicted.astype(float)))


def _joined(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], Mapping):
        return {key: _joined([part[key] for part in parts]) for key in parts[0]}
    if isinstance(parts[0], list | tuple):
        return [_joined(column) for column in zip(*parts, strict=True)]
    arrays = list(map(np.asarray, parts))
    # A model's own squeeze() takes the batch axis from a batch of one row.
    row = max(arrays, key=np.ndim).shape[1:]
    return np.concatenate([a if a.ndim > len(row) else a.reshape(1, *row) for a in arrays])


def _number(value: Any) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ArgumentError(f"metric= must return one number, and returned {value!r}.")
    return float(array.item())


def _mismatch(name: str, true: np.ndarray, predicted: np.ndarray) -> DataError:
    return DataError(
        f"{name} cannot compare labels of the shape {true.shape} with outputs of the shape "
        f"{predicted.shape}. Change the model's last layer, label_cols or the metric."
    )

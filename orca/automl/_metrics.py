"""Computes a search's metric from all labels and all predictions, by name or with a function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from learn.errors import ArgumentError, DataError

Formula = Callable[[np.ndarray, np.ndarray], Any]

# The smallest divisor. With it, a label of 0 gives a large relative error instead of NaN.
_EPSILON = 1e-10


def _relative_error(true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return (true - predicted) / np.where(np.abs(true) < _EPSILON, _EPSILON, true)


def _symmetric_error(true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return np.abs(true - predicted) / np.maximum(np.abs(true) + np.abs(predicted), _EPSILON)


def _msle(true: np.ndarray, predicted: np.ndarray) -> Any:
    return np.mean((np.log1p(true.clip(0)) - np.log1p(predicted.clip(0))) ** 2)


def _r2(true: np.ndarray, predicted: np.ndarray) -> Any:
    """Averages R² over the outputs. An output with constant labels scores 1 if exact, else 0."""
    residual, total = ((true - predicted) ** 2).sum(0), ((true - true.mean(0)) ** 2).sum(0)
    return np.mean(np.where(total > 0, 1 - residual / np.where(total > 0, total, 1), residual == 0))


def _accuracy(true: np.ndarray, predicted: np.ndarray, threshold: float | None = None) -> Any:
    """Computes accuracy for class indices, one-hot labels, or binary labels with one score each.

    A binary label is predicted if its score exceeds `threshold`. If that is None, the scores must
    be probabilities.
    """
    if true.shape == predicted.shape[:-1] or true.shape == (*predicted.shape[:-1], 1):
        if predicted.ndim > 1 and predicted.shape[-1] > 1:
            return np.mean(predicted.argmax(-1) == true.reshape(predicted.shape[:-1]))
    elif true.shape != predicted.shape:
        raise _shape_error("accuracy", true, predicted)
    is_one_hot = true.ndim > 1 and true.shape[-1] > 1 and np.allclose(true.sum(-1), 1)
    if is_one_hot:
        return np.mean(predicted.argmax(-1) == true.argmax(-1))
    if threshold is None and ((predicted < 0) | (predicted > 1)).any():
        raise DataError(
            "The metric 'accuracy' compares the model's outputs with 0.5, but some lie outside "
            "[0, 1], so they may be logits. Compile the model with metrics=['accuracy'], or set "
            "metric= to a function of (y_true, y_pred)."
        )
    return np.mean((predicted > (0.5 if threshold is None else threshold)) == true)


FORMULAS: dict[str, Formula] = {
    "me": lambda t, p: np.mean(t - p),
    "mae": lambda t, p: np.mean(np.abs(t - p)),
    "mse": lambda t, p: np.mean((t - p) ** 2),
    "rmse": lambda t, p: np.sqrt(np.mean((t - p) ** 2)),
    "msle": _msle,
    "mpe": lambda t, p: 100 * np.mean(_relative_error(t, p)),
    "mape": lambda t, p: 100 * np.mean(np.abs(_relative_error(t, p))),
    "mspe": lambda t, p: 100 * np.mean(_relative_error(t, p) ** 2),
    "smape": lambda t, p: 100 * np.mean(_symmetric_error(t, p)),
    "mdape": lambda t, p: 100 * np.median(np.abs(_relative_error(t, p))),
    "smdape": lambda t, p: 100 * np.median(_symmetric_error(t, p)),
    "r2": _r2,
    "accuracy": _accuracy,
}
HIGHER_IS_BETTER = ("r2", "accuracy")


@dataclass(frozen=True)
class MetricScorer:
    """Computes a metric that is a key of FORMULAS, or a function of (y_true, y_pred)."""

    metric: str | Callable[[Any, Any], Any]

    def __call__(self, batches: Sequence[tuple[Any, Any]], *, from_logits: bool = False) -> float:
        """Scores (labels, predictions) pairs, each an array or a list or dict of arrays."""
        true, predicted = (_concatenate(side) for side in zip(*batches, strict=True))
        are_arrays = isinstance(true, np.ndarray) and isinstance(predicted, np.ndarray)
        if are_arrays and true.squeeze().shape == predicted.squeeze().shape:
            true = true.reshape(predicted.shape)  # Otherwise (n,) and (n, 1) would broadcast.
        if callable(self.metric):
            return _as_number(self.metric(true, predicted))
        if not are_arrays:
            raise DataError(
                f"The metric {self.metric!r} takes one output and one label, but this model has "
                "several. Set metric= to a function of (y_true, y_pred) that picks them."
            )
        if self.metric == "accuracy" and from_logits:
            return float(_accuracy(true.astype(float), predicted.astype(float), threshold=0))
        if self.metric != "accuracy" and true.shape != predicted.shape:
            raise _shape_error(self.metric, true, predicted)
        return float(FORMULAS[self.metric](true.astype(float), predicted.astype(float)))


def _concatenate(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], Mapping):
        return {key: _concatenate([part[key] for part in parts]) for key in parts[0]}
    if isinstance(parts[0], list | tuple):
        return [_concatenate(column) for column in zip(*parts, strict=True)]
    arrays = list(map(np.asarray, parts))
    # If the model calls squeeze(), a batch of one row has lost its batch axis.
    row_shape = max(arrays, key=np.ndim).shape[1:]
    return np.concatenate(
        [a if a.ndim > len(row_shape) else a.reshape(1, *row_shape) for a in arrays]
    )


def _as_number(value: Any) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ArgumentError(f"The metric function must return one number, not {value!r}.")
    return float(array.item())


def _shape_error(name: str, true: np.ndarray, predicted: np.ndarray) -> DataError:
    return DataError(
        f"The metric {name!r} cannot compare labels of the shape {true.shape} with outputs of the "
        f"shape {predicted.shape}. Change the model's last layer, label_cols or the metric."
    )

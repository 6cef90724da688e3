"""The stock metrics as accumulators: call one with each batch, then `compute()`."""

from functools import partial
from typing import Any, ClassVar

from learn import metrics
from learn.pytorch.metrics.collection import Accumulator

__all__ = [
    "AUROC",
    "MAE",
    "MSE",
    "ROC",
    "Accuracy",
    "BinaryAccuracy",
    "BinaryCrossEntropy",
    "CategoricalAccuracy",
    "CategoricalCrossEntropy",
    "F1Score",
    "KLDivergence",
    "Poisson",
    "Precision",
    "PrecisionRecallCurve",
    "PytorchMetric",
    "Recall",
    "SparseCategoricalAccuracy",
    "SparseCategoricalCrossEntropy",
    "Top5Accuracy",
]


class PytorchMetric:
    """What a `Metric`'s `get_pytorch_metric` gives. Subclass it for one of your own."""

    def __call__(self, preds: Any, targets: Any) -> None:
        raise NotImplementedError

    def compute(self) -> Any:
        """The result over all the batches that it has been called with."""
        raise NotImplementedError


class _Stock(Accumulator, PytorchMetric):
    _kind: ClassVar[type[metrics.StockMetric]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Takes the arguments of its namesake in `orca.learn.metrics`."""
        super().__init__(self._kind(*args, **kwargs))
        self.constructor_call = partial(type(self), *args, **kwargs)  # A saved stage pickles this.


def _of(kind: type[metrics.StockMetric], name: str | None = None) -> Any:
    members = {"_kind": kind, "__doc__": kind.__doc__, "__module__": __name__}
    return type(name or kind.__name__, (_Stock,), members)


AUROC = _of(metrics.AUC, "AUROC")
MAE = _of(metrics.MAE)
MSE = _of(metrics.MSE)
ROC = _of(metrics.ROC)
Accuracy = _of(metrics.Accuracy)
BinaryAccuracy = _of(metrics.BinaryAccuracy)
BinaryCrossEntropy = _of(metrics.BinaryCrossEntropy)
CategoricalAccuracy = _of(metrics.CategoricalAccuracy)
CategoricalCrossEntropy = _of(metrics.CategoricalCrossEntropy)
F1Score = _of(metrics.F1Score)
KLDivergence = _of(metrics.KLDivergence)
Poisson = _of(metrics.Poisson)
Precision = _of(metrics.Precision)
PrecisionRecallCurve = _of(metrics.PrecisionRecallCurve)
Recall = _of(metrics.Recall)
SparseCategoricalAccuracy = _of(metrics.SparseCategoricalAccuracy)
SparseCategoricalCrossEntropy = _of(metrics.SparseCategoricalCrossEntropy)
Top5Accuracy = _of(metrics.Top5Accuracy)

"""The built-in metrics as accumulators: call one with each batch, and then `compute()`."""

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
    """The accumulator that `Metric.get_pytorch_metric` returns. Subclass it for your own metric."""

    def __call__(self, preds: Any, targets: Any) -> None:
        """Adds a batch of the model's outputs, `preds`, and of their labels, `targets`."""
        raise NotImplementedError

    def compute(self) -> Any:
        """Returns the result over all the batches that it has been called with."""
        raise NotImplementedError


class _Stock(Accumulator, PytorchMetric):
    _kind: ClassVar[type[metrics.StockMetric]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Takes the same arguments as the class of this name in `orca.learn.metrics`."""
        super().__init__(self._kind(*args, **kwargs))
        self.constructor_call = partial(type(self), *args, **kwargs)  # A saved stage pickles this.


def _accumulator_class(kind: type[metrics.StockMetric], name: str | None = None) -> Any:
    members = {"_kind": kind, "__doc__": kind.__doc__, "__module__": __name__}
    return type(name or kind.__name__, (_Stock,), members)


AUROC = _accumulator_class(metrics.AUC, "AUROC")
MAE = _accumulator_class(metrics.MAE)
MSE = _accumulator_class(metrics.MSE)
ROC = _accumulator_class(metrics.ROC)
Accuracy = _accumulator_class(metrics.Accuracy)
BinaryAccuracy = _accumulator_class(metrics.BinaryAccuracy)
BinaryCrossEntropy = _accumulator_class(metrics.BinaryCrossEntropy)
CategoricalAccuracy = _accumulator_class(metrics.CategoricalAccuracy)
CategoricalCrossEntropy = _accumulator_class(metrics.CategoricalCrossEntropy)
F1Score = _accumulator_class(metrics.F1Score)
KLDivergence = _accumulator_class(metrics.KLDivergence)
Poisson = _accumulator_class(metrics.Poisson)
Precision = _accumulator_class(metrics.Precision)
PrecisionRecallCurve = _accumulator_class(metrics.PrecisionRecallCurve)
Recall = _accumulator_class(metrics.Recall)
SparseCategoricalAccuracy = _accumulator_class(metrics.SparseCategoricalAccuracy)
SparseCategoricalCrossEntropy = _accumulator_class(metrics.SparseCategoricalCrossEntropy)
Top5Accuracy = _accumulator_class(metrics.Top5Accuracy)
